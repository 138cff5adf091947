#include "wrapq/wrappers/text/weights.h"

#include <fmt/ranges.h>

#include "core/json_object.h"
#include "wrapq/core/files.h"
#include "wrapq/core/safetensors.h"

namespace wrapq {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSingleWeightsFile = "model.safetensors";
constexpr const char* kWeightsIndexFile = "model.safetensors.index.json";
constexpr uint64_t kMaxIndexBytes = 64 << 20;

/// True for a dangling link too, so that reading it gives the precise error.
bool is_folder_entry(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

/// The names of the tensors in each shard.
std::map<std::string, std::vector<std::string>> read_shard_index(const fs::path& path) {
  const auto place = fmt::format("'{}'", path.string());
  const auto index = parse_json_object(read_text(path, kMaxIndexBytes), place);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object() || map->empty()) {
    fail("{} needs a 'weight_map' from tensor names to file names. Download it again.", place);
  }
  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [name, shard] : map->items()) {
    if (!shard.is_string()) {
      fail("{} puts '{}' in {}, but a shard must be a file inside the model's folder.", place, name,
           json_excerpt(shard));
    }
    shards[shard.get<std::string>()].push_back(name);
  }
  return shards;
}

TensorMap read_shards(const fs::path& folder) {
  TensorMap tensors;
  for (const auto& [shard, names] : read_shard_index(folder / kWeightsIndexFile)) {
    auto stored = read_safetensors(file_beside(folder / kWeightsIndexFile, shard)).tensors;
    for (const auto& name : names) {
      if (!stored.contains(name)) {
        fail("'{}' lacks '{}', which {} puts there. Download the model again.", (folder / shard).string(),
             name, kWeightsIndexFile);
      }
      tensors.insert(stored.extract(name));
    }
  }
  return tensors;
}

}  // namespace

TensorMap read_pretrained_weights(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::is_directory(folder, ignored)) {
    fail("'{}' is not a folder. Give the folder that holds config.json and the weights.", folder.string());
  }
  if (is_folder_entry(folder / kSingleWeightsFile))
    return read_safetensors(folder / kSingleWeightsFile).tensors;
  if (is_folder_entry(folder / kWeightsIndexFile)) return read_shards(folder);
  for (const char* pickled : {"pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (is_folder_entry(folder / pickled)) {
      fail(
          "'{}' has only pickled weights ({}), and wrapq reads safetensors. Load the model in transformers "
          "and "
          "call save_pretrained.",
          folder.string(), pickled);
    }
  }
  fail("the weights are missing: '{}' has neither {} nor {}. Download them.", folder.string(),
       kSingleWeightsFile, kWeightsIndexFile);
}

Tensor Weights::get(const std::string& name, at::IntArrayRef shape) const {
  const auto whole = path(name);
  const auto found = tensors_->find(whole);
  if (found == tensors_->end() || !found->second.defined()) {
    fail("the checkpoint lacks the tensor '{}'. Check that config.json belongs to these weights.", whole);
  }
  const auto& tensor = found->second;
  if (!tensor.is_floating_point() || tensor.itemsize() < 2) {
    fail("'{}' is {}, and weights must be floats of 16 bits or more. Start from the float checkpoint.", whole,
         c10::toString(tensor.scalar_type()));
  }
  if (tensor.sizes() != shape) {
    fail("'{}' has the shape {}, but the config implies {}. Check that config.json belongs to these weights.",
         whole, tensor.sizes().vec(), shape.vec());
  }
  return tensor;
}

}  // namespace wrapq
