#include "onnx/writer.h"

#include <fmt/format.h>
#include <google/protobuf/io/coded_stream.h>

#include <array>
#include <optional>
#include <set>

#include "wrapq/core/files.h"

namespace wrapq::exporting {
namespace {

using onnx::TensorProto;

/// Runtimes can map external tensors that start on a page.
constexpr int64_t kPageBytes = 4096;

void write_raw(const Constant& constant, std::ostream& stream) {
  const Tensor bytes = raw_bytes(constant);
  stream.write(static_cast<const char*>(bytes.const_data_ptr()), bytes.numel());
}

/// What comes before the `size` bytes of a length-delimited field.
std::string field_prefix(int field, int64_t size) {
  using google::protobuf::io::CodedOutputStream;
  constexpr int kLengthDelimited = 2;
  std::array<uint8_t, 16> bytes{};
  uint8_t* end = CodedOutputStream::WriteTagToArray(field << 3 | kLengthDelimited, bytes.data());
  end = CodedOutputStream::WriteVarint64ToArray(size, end);
  return {bytes.data(), end};
}

void set_entry(onnx::StringStringEntryProto& entry, const std::string& key, const std::string& value) {
  entry.set_key(key);
  entry.set_value(value);
}

/// An initializer's place in the files.
struct Placed {
  const Constant* constant;
  /// Its encoding in the model, up to the raw data if that is there.
  std::string head;
  std::optional<int64_t> external_offset;
};

void point_to_file(TensorProto& tensor, const std::string& location, int64_t offset, int64_t length) {
  tensor.set_data_location(TensorProto::EXTERNAL);
  set_entry(*tensor.add_external_data(), "location", location);
  set_entry(*tensor.add_external_data(), "offset", std::to_string(offset));
  set_entry(*tensor.add_external_data(), "length", std::to_string(length));
}

Placed place(const Name& name, const Constant& constant, const std::string& data_file,
             std::optional<int64_t> external_offset) {
  TensorProto tensor = tensor_header(name, constant);
  if (external_offset) point_to_file(tensor, data_file, *external_offset, raw_size(constant));
  auto head = tensor.SerializeAsString();
  const int64_t inline_size = external_offset ? 0 : raw_size(constant);
  if (!external_offset) head += field_prefix(TensorProto::kRawDataFieldNumber, inline_size);
  const auto prefix = field_prefix(onnx::GraphProto::kInitializerFieldNumber, std::ssize(head) + inline_size);
  return {&constant, prefix + head, external_offset};
}

/// A model's encoding, with gaps for the constants' values.
struct FilePlan {
  std::string head;
  std::vector<Placed> initializers;
  int64_t model_bytes = 0;
  int64_t external_bytes = 0;
};

/// With an empty `data_file`, everything goes in the model.
FilePlan plan_files(const Graph& graph, const std::string& model_fields, const std::string& data_file) {
  FilePlan plan;
  const auto nodes = graph.proto.SerializeAsString();
  int64_t initializer_bytes = 0;
  for (const auto& [name, constant] : graph.constants) {
    std::optional<int64_t> offset;
    if (!data_file.empty() && raw_size(constant) >= kLeastLargeBytes) {
      offset = (plan.external_bytes + kPageBytes - 1) / kPageBytes * kPageBytes;
      plan.external_bytes = *offset + raw_size(constant);
    }
    plan.initializers.push_back(place(name, constant, data_file, offset));
    initializer_bytes += std::ssize(plan.initializers.back().head) + (offset ? 0 : raw_size(constant));
  }
  const int64_t graph_bytes = std::ssize(nodes) + initializer_bytes;
  plan.head = model_fields + field_prefix(onnx::ModelProto::kGraphFieldNumber, graph_bytes) + nodes;
  plan.model_bytes = std::ssize(plan.head) + initializer_bytes;
  return plan;
}

/// All of a model but its graph.
onnx::ModelProto header_for(const Graph& graph, const std::map<std::string, std::string>& metadata) {
  onnx::ModelProto model = graph.header;
  std::set<std::string> missing;
  for_each_node(graph.proto.node(), [&](const Node& node) { missing.insert(node.domain()); });
  for (const auto& opset : model.opset_import()) missing.erase(opset.domain());
  for (const std::string& domain : missing) {
    auto& opset = *model.add_opset_import();
    opset.set_domain(domain);
    opset.set_version(1);
  }
  model.set_producer_name("wrapq");
  model.set_producer_version(WRAPQ_VERSION);
  erase_messages(*model.mutable_metadata_props(),
                 [](const auto& entry) { return entry.key().starts_with("wrapq."); });
  for (const auto& [key, value] : metadata) set_entry(*model.add_metadata_props(), key, value);
  return model;
}

}  // namespace

EncodedModel encode_model(const Graph& graph, bool optimize) {
  EncodedModel encoded{.optimize = optimize};
  onnx::ModelProto model = header_for(graph, {});
  *model.mutable_graph() = graph.proto;
  for (const auto& [name, constant] : graph.constants) {
    TensorProto& tensor = *model.mutable_graph()->add_initializer();
    const bool is_large = raw_size(constant) >= kLeastLargeBytes;
    tensor = is_large ? tensor_header(name, constant) : whole_tensor(name, constant);
    if (!is_large) continue;
    // A file for each, so that none is copied.
    const std::string location = fmt::format("{}.bin", encoded.files.size());
    point_to_file(tensor, location, 0, raw_size(constant));
    encoded.files[location] = raw_bytes(constant);
  }
  encoded.bytes = model.SerializeAsString();
  return encoded;
}

std::filesystem::path data_path_for(const std::filesystem::path& model) {
  return std::filesystem::path(model).concat("_data");
}

std::vector<std::filesystem::path> write_model(const Graph& graph,
                                               const std::map<std::string, std::string>& metadata,
                                               const std::filesystem::path& path, int64_t max_file_bytes,
                                               const Progress& progress) {
  const auto data_path = data_path_for(path);
  const auto model_fields = header_for(graph, metadata).SerializeAsString();
  auto plan = plan_files(graph, model_fields, "");
  if (plan.model_bytes > max_file_bytes)
    plan = plan_files(graph, model_fields, data_path.filename().string());

  AtomicFile model(path);
  std::optional<AtomicFile> data;
  if (plan.external_bytes > 0) data.emplace(data_path);
  model.stream() << plan.head;
  int64_t done = 0;
  for (const auto& initializer : plan.initializers) {
    model.stream() << initializer.head;
    auto& stream =
        initializer.external_offset ? data->stream().seekp(*initializer.external_offset) : model.stream();
    write_raw(*initializer.constant, stream);
    if (progress) progress("export", ++done, std::ssize(plan.initializers));
  }
  data ? model.commit_with(*data) : model.commit();
  return data ? std::vector{path, data_path} : std::vector{path};
}

}  // namespace wrapq::exporting
