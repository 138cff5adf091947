#include "wrapq/wrappers/text/weights.h"

#include <ATen/ATen.h>

#include "support/refusal.h"
#include "support/scratch_folder.h"
#include "wrapq/core/safetensors.h"

namespace wrapq {
namespace {

class PretrainedWeights : public testing::Test {
 protected:
  void save(const std::string& file, const std::string& name, float value) {
    write_safetensors(folder / file, {{{name, at::full({2}, value)}}});
  }
  TensorMap read_with_index(const std::string& map) {
    std::filesystem::create_directories(folder / "model");
    folder.write("model/model.safetensors.index.json", fmt::format(R"({{"weight_map":{}}})", map));
    return read_pretrained_weights(folder / "model");
  }

  ScratchFolder folder;
};

TEST_F(PretrainedWeights, ReadsOneFile) {
  save("model.safetensors", "a", 3);
  EXPECT_TRUE(read_pretrained_weights(folder.path()).at("a").equal(at::full({2}, 3.0F)));
}

TEST_F(PretrainedWeights, ReadsShardsAlsoThroughTheLinksOfACache) {
  save("model/1.safetensors", "a", 1);
  save("store/ab/hash", "b", 2);
  const std::string map = R"({"a":"1.safetensors","b":"2.safetensors"})";
  std::filesystem::create_directory(folder / "blobs");
  std::filesystem::create_symlink("../store/ab/hash", folder / "blobs/hash");
  std::filesystem::create_symlink("../blobs/hash", folder / "model/2.safetensors");
  EXPECT_REFUSED(read_with_index(map), "outside its folder");

  const auto index = folder / "model/model.safetensors.index.json";
  std::filesystem::rename(index, folder / "blobs/index");
  std::filesystem::create_symlink("../blobs/index", index);
  const auto tensors = read_with_index(map);
  EXPECT_EQ(tensors.at("a")[0].item<float>(), 1);
  EXPECT_EQ(tensors.at("b")[0].item<float>(), 2);
}

TEST_F(PretrainedWeights, RefusesShardNamesThatLeaveTheFolder) {
  save("outside", "a", 1);
  for (const auto& name :
       std::vector<std::string>{"../outside", "x/../../outside", folder / "outside", "", "..\\u0000"}) {
    EXPECT_REFUSED(read_with_index(fmt::format(R"({{"a":"{}"}})", name)), "outside its folder");
  }
}

TEST_F(PretrainedWeights, NamesWhatIsWrongWithAnIndex) {
  save("model/1.safetensors", "a", 1);
  EXPECT_REFUSED(read_with_index(R"({"a":"1.safetensors","b":"2.safetensors"})"),
                 "2.safetensors': the file is missing");
  EXPECT_REFUSED(read_with_index(R"({"b":"1.safetensors"})"), "lacks 'b'");
  EXPECT_REFUSED(read_with_index("[]"), "needs a 'weight_map'");
  EXPECT_REFUSED(read_with_index("{"), "not valid JSON");
}

TEST_F(PretrainedWeights, NamesWhatAFolderLacks) {
  EXPECT_REFUSED(read_pretrained_weights(folder / "absent"), "is not a folder");
  EXPECT_REFUSED(read_pretrained_weights(folder.path()), "neither model.safetensors nor");
  folder.write("pytorch_model.bin", "");
  EXPECT_REFUSED(read_pretrained_weights(folder.path()), "only pickled weights (pytorch_model.bin)");
}

TEST(Weights, ChecksNameTypeAndShape) {
  const TensorMap tensors{{"mlp.up.weight", at::ones({2, 3}, at::kBFloat16)},
                          {"mlp.up.codes", at::ones({2}, at::kChar)}};
  const auto up = Weights(tensors)["mlp"]["up"];
  EXPECT_TRUE(up.get("weight", {2, 3}).is_same(tensors.at("mlp.up.weight")));
  EXPECT_REFUSED(up.get("weight", {3, 2}), "has the shape [2, 3], but the config implies [3, 2]");
  EXPECT_REFUSED(up.get("bias", {2}), "lacks the tensor 'mlp.up.bias'");
  EXPECT_REFUSED(up.get("codes", {2}), "must be floats");
}

}  // namespace
}  // namespace wrapq
