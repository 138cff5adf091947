#include "onnx/writer.h"

#include <c10/util/accumulate.h>
#include <google/protobuf/io/coded_stream.h>

#include <array>
#include <optional>

#include "wrapq/core/files.h"

namespace wrapq::exporting {
namespace {

using onnx::TensorProto;

constexpr int kOpset = 21;
constexpr int kIrVersion = 10;
/// Smaller constants stay in the model, where shape inference can read them.
constexpr int64_t kLeastExternalBytes = 1024;
/// Runtimes can map external tensors that start on a page.
constexpr int64_t kPageBytes = 4096;

at::ScalarType element_type(DataType type) {
  static const std::map<DataType, at::ScalarType> types = {{TensorProto::FLOAT, at::kFloat},
                                                           {TensorProto::FLOAT16, at::kHalf},
                                                           {TensorProto::BOOL, at::kBool},
                                                           {TensorProto::INT4, at::kChar},
                                                           {TensorProto::UINT4, at::kByte},
                                                           {TensorProto::INT8, at::kChar},
                                                           {TensorProto::UINT8, at::kByte},
                                                           {TensorProto::INT16, at::kShort},
                                                           {TensorProto::UINT16, at::kUInt16},
                                                           {TensorProto::INT32, at::kInt},
                                                           {TensorProto::INT64, at::kLong},
                                                           {TensorProto::FLOAT8E4M3FN, at::kFloat8_e4m3fn},
                                                           {TensorProto::FLOAT8E5M2, at::kFloat8_e5m2}};
  return types.at(type);
}

int64_t raw_size(const Constant& constant) {
  const int64_t count = c10::multiply_integers(constant.dims);
  if (is_nibble(constant.type)) return (count + 1) / 2;
  return count * static_cast<int64_t>(c10::elementSize(element_type(constant.type)));
}

void write_raw(const Constant& constant, std::ostream& stream) {
  auto values = constant.load().to(at::kCPU, element_type(constant.type)).contiguous();
  if (is_nibble(constant.type)) values = pack_codes(values, 4);
  TORCH_INTERNAL_ASSERT(static_cast<int64_t>(values.nbytes()) == raw_size(constant));
  stream.write(static_cast<const char*>(values.const_data_ptr()), raw_size(constant));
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

Placed place(const Name& name, const Constant& constant, const std::string& data_file,
             std::optional<int64_t> external_offset) {
  TensorProto tensor;
  tensor.set_name(name);
  tensor.set_data_type(constant.type);
  for (const int64_t dim : constant.dims) tensor.add_dims(dim);
  if (external_offset) {
    tensor.set_data_location(TensorProto::EXTERNAL);
    set_entry(*tensor.add_external_data(), "location", data_file);
    set_entry(*tensor.add_external_data(), "offset", std::to_string(*external_offset));
    set_entry(*tensor.add_external_data(), "length", std::to_string(raw_size(constant)));
  }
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
    if (!data_file.empty() && raw_size(constant) >= kLeastExternalBytes) {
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

/// The encoding of all of a model but its graph.
std::string encode_model_fields(const std::map<std::string, std::string>& metadata) {
  onnx::ModelProto model;
  model.set_ir_version(kIrVersion);
  model.set_producer_name("wrapq");
  model.set_producer_version(WRAPQ_VERSION);
  auto& opset = *model.add_opset_import();
  opset.set_domain("");
  opset.set_version(kOpset);
  for (const auto& [key, value] : metadata) set_entry(*model.add_metadata_props(), key, value);
  return model.SerializeAsString();
}

}  // namespace

std::vector<std::filesystem::path> write_model(const Graph& graph,
                                               const std::map<std::string, std::string>& metadata,
                                               const std::filesystem::path& path, int64_t max_file_bytes,
                                               const Progress& progress) {
  const auto data_path = std::filesystem::path(path).concat("_data");
  const auto model_fields = encode_model_fields(metadata);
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
  // The model comes last, so that it never names data that is not there.
  if (data) data->commit();
  model.commit();
  return data ? std::vector{path, data_path} : std::vector{path};
}

}  // namespace wrapq::exporting
