#include "wrapq/core/safetensors.h"

#include <ATen/ATen.h>

#include "support/refusal.h"
#include "support/scratch_folder.h"
#include "wrapq/core/files.h"

namespace wrapq {
namespace {

std::string safetensors_bytes(const std::string& header, const std::string& data) {
  std::string length;
  for (int byte = 0; byte < 8; ++byte) length += static_cast<char>(header.size() >> (8 * byte));
  return length + header + data;
}

std::string lone_tensor_header(const std::string& dtype, const std::string& shape,
                               const std::string& offsets) {
  return fmt::format(R"({{"t":{{"data_offsets":{},"dtype":"{}","shape":{}}}}})", offsets, dtype, shape);
}

class SafetensorsFile : public testing::Test {
 protected:
  Safetensors read(const std::string& bytes) {
    return read_safetensors(folder.write("bad.safetensors", bytes));
  }
  Safetensors read(const std::string& header, size_t data) {
    return read(safetensors_bytes(header, std::string(data, '\0')));
  }

  ScratchFolder folder;
  std::filesystem::path path = folder / "model.safetensors";
};

TEST_F(SafetensorsFile, KeepsEveryTypeShapeAndTheMetadata) {
  Safetensors written{.metadata = {{"note", "\"é\" [{"}}};
  for (const auto dtype :
       {at::kBool, at::kByte, at::kChar, at::kShort, at::kUInt16, at::kInt, at::kLong, at::kHalf,
        at::kBFloat16, at::kFloat, at::kDouble, at::kFloat8_e4m3fn, at::kFloat8_e5m2}) {
    written.tensors[c10::toString(dtype)] = at::arange(15).view({3, 5}).to(dtype).t();
  }
  written.tensors["scalar"] = at::scalar_tensor(2.5).requires_grad_();
  written.tensors["empty"] = at::zeros({4, 0});
  write_safetensors(path, written);

  const auto loaded = read_safetensors(path);
  EXPECT_EQ(loaded.metadata, written.metadata);
  ASSERT_EQ(loaded.tensors.size(), written.tensors.size());
  for (const auto& [name, tensor] : written.tensors) {
    EXPECT_EQ(loaded.tensors.at(name).dtype(), tensor.dtype());
    EXPECT_TRUE(loaded.tensors.at(name).to(at::kFloat).equal(tensor.to(at::kFloat))) << name;
  }
}

TEST_F(SafetensorsFile, IsWrittenAsTheFormatSpellsIt) {
  write_safetensors(path, {{{"t", at::tensor({1, 258}, at::kShort)}}});
  auto header = lone_tensor_header("I16", "[2]", "[0,4]");
  header.resize(56, ' ');
  EXPECT_EQ(read_text(path, 999), safetensors_bytes(header, std::string("\1\0\2\1", 4)));
}

TEST_F(SafetensorsFile, TensorsOutliveTheFileAndNeverWriteToIt) {
  write_safetensors(path, {{{"t", at::ones({5000})}}});
  const auto changed = read_safetensors(path).tensors.at("t").add_(1);
  const auto kept = read_safetensors(path).tensors.at("t");
  write_safetensors(path, {{{"t", kept.mul(7)}}});
  std::filesystem::remove(path);
  EXPECT_EQ(changed.sum().item<float>(), 10000);
  EXPECT_EQ(kept.sum().item<float>(), 5000);
}

TEST_F(SafetensorsFile, AlignsAMisalignedTensor) {
  const auto header = lone_tensor_header("I32", "[1]", "[0,4]");
  ASSERT_NE(header.size() % 4, 0);
  const auto tensor = read(safetensors_bytes(header, std::string("\7\0\0\0", 4))).tensors.at("t");
  EXPECT_EQ(reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 4, 0);
  EXPECT_EQ(tensor.item<int>(), 7);
}

TEST_F(SafetensorsFile, IsRefusedWhereverItIsCut) {
  write_safetensors(path, {{{"a", at::ones({3})}, {"b", at::ones({2}, at::kByte)}}});
  const auto bytes = read_text(path, 999);
  for (size_t size = 1; size < bytes.size(); ++size)
    EXPECT_REFUSED(read(bytes.substr(0, size)), "bad.safetensors' is truncated");
}

TEST_F(SafetensorsFile, NamesWhatElseWasDownloaded) {
  EXPECT_REFUSED(read_safetensors(path), "model.safetensors': the file is missing");
  EXPECT_REFUSED(read(""), "bad.safetensors' is empty");
  EXPECT_REFUSED(read("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"), "Git LFS pointer");
  EXPECT_REFUSED(read("<!DOCTYPE html><html>"), "not a safetensors file");
}

TEST_F(SafetensorsFile, RefusesABadHeader) {
  EXPECT_REFUSED(read("{", 0), "not valid JSON");
  EXPECT_REFUSED(read("[]", 0), "must be a JSON object");
  EXPECT_REFUSED(read(std::string(100000, '['), 0), "nested more than");
  EXPECT_REFUSED(read(R"({"t":1e999})", 0), "too large");
  EXPECT_REFUSED(read(R"({"t":3})", 0), "must be described by an object");
  EXPECT_REFUSED(read(R"({"t":{}})", 0), "dtype null");
  EXPECT_REFUSED(read(R"({"__metadata__":{"a":1}})", 0), "names to strings");
  EXPECT_REFUSED(read(lone_tensor_header("F24", "[1]", "[0,3]"), 3), "F24");
  for (const char* shape : {"[-1]", "[1.5]", "1", "[9223372036854775808]"}) {
    EXPECT_REFUSED(read(lone_tensor_header("F32", shape, "[0,4]"), 4), "list of sizes");
  }
  for (const char* shape : {"[4611686018427387904]", "[0,4294967296,4294967296]"}) {
    EXPECT_REFUSED(read(lone_tensor_header("F32", shape, "[0,0]"), 0), "too large");
  }
}

TEST_F(SafetensorsFile, RefusesBadOffsets) {
  for (const char* offsets : {"[0,8]", "[4,0]", "[0]", "[0,4,4]"}) {
    EXPECT_REFUSED(read(lone_tensor_header("F32", "[1]", offsets), 8), "takes 4 bytes");
  }
  EXPECT_REFUSED(read(lone_tensor_header("F32", "[1]", "[4,8]"), 8), "leave gaps");
  EXPECT_REFUSED(read(lone_tensor_header("F32", "[1]", "[0,4]"), 8), "4 stray bytes");
  EXPECT_REFUSED(read(R"({"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]},)"
                      R"("b":{"dtype":"U8","shape":[2],"data_offsets":[1,3]}})",
                      3),
                 "overlap");
}

TEST_F(SafetensorsFile, WritesNothingThatItCannotStore) {
  EXPECT_REFUSED(write_safetensors(path, {{{"t", Tensor()}}}), "not a dense tensor");
  EXPECT_REFUSED(write_safetensors(path, {{{"t", at::zeros({1}, at::kComplexDouble)}}}), "ComplexDouble");
  EXPECT_REFUSED(write_safetensors(path, {{{"__metadata__", at::zeros({1})}}}), "reserved");
  EXPECT_REFUSED(write_safetensors(path, {{{"\xff", at::zeros({1})}}}), "UTF-8");
  EXPECT_EQ(folder.entries(), 0);
}

}  // namespace
}  // namespace wrapq
