// Changes a model's structure. Most changes to its bytes would only make it fail to parse.
#include <onnx/onnx-ml.pb.h>

#include <array>
#include <random>

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace {

constexpr auto kOps = std::to_array<const char*>({"MatMul",
                                                  "Gemm",
                                                  "Conv",
                                                  "ConvTranspose",
                                                  "Gather",
                                                  "Add",
                                                  "Mul",
                                                  "Div",
                                                  "Clip",
                                                  "Relu",
                                                  "Cast",
                                                  "Reshape",
                                                  "Transpose",
                                                  "Softmax",
                                                  "Where",
                                                  "Constant",
                                                  "Identity",
                                                  "MaxPool",
                                                  "Concat",
                                                  "Pow",
                                                  "ReduceMean",
                                                  "Split",
                                                  "QuantizeLinear",
                                                  "DequantizeLinear",
                                                  "QLinearConv",
                                                  "QLinearMatMul",
                                                  "MatMulInteger",
                                                  "MatMulNBits",
                                                  "If"});
constexpr auto kAttributes =
    std::to_array<const char*>({"axis", "group", "to", "transB", "block_size", "K", "bits"});
constexpr auto kNumbers =
    std::to_array<int64_t>({-100, -2, -1, 0, 1, 2, 3, 4, 7, 10, 13, 16, 21, 1 << 30, INT64_MAX});

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  void change(onnx::GraphProto& graph) {
    if (graph.node().empty()) return;
    onnx::NodeProto& node = any(*graph.mutable_node());
    onnx::AttributeProto* attribute = node.attribute().empty() ? nullptr : &any(*node.mutable_attribute());
    const onnx::NodeProto& other = any(graph.node());
    const auto& names = random_() % 2 == 0 ? other.input() : other.output();
    const std::string name = names.empty() ? "" : any(names);
    if (attribute != nullptr && attribute->has_g() && random_() % 2 == 0)
      return change(*attribute->mutable_g());
    if (!graph.initializer().empty() && random_() % 4 == 0) return change(any(*graph.mutable_initializer()));
    switch (random_() % 7) {
      case 0:
        return node.set_op_type(any(kOps));
      case 1:
        return node.add_input(name);
      case 2:
        if (!node.input().empty()) node.mutable_input()->RemoveLast();
        return;
      case 3:
        if (!node.input().empty()) any(*node.mutable_input()) = name;
        return;
      case 4:
        attribute = node.add_attribute();
        attribute->set_name(any(kAttributes));
        attribute->set_type(onnx::AttributeProto::INT);
        return attribute->set_i(any(kNumbers));
      case 5:
        if (attribute != nullptr) change(*attribute->mutable_ints());
        return;
      default:
        return node.clear_attribute();
    }
  }

 private:
  template <class Items>
  auto any(Items& items) -> decltype(items[0]) {
    return items[static_cast<int>(random_() % items.size())];
  }

  void change(google::protobuf::RepeatedField<int64_t>& numbers) {
    numbers.Resize(static_cast<int>(random_() % 5), 1);
    if (!numbers.empty()) any(numbers) = any(kNumbers);
  }

  /// Keeps the bytes in step with the shape, or the reader would refuse it at once.
  void change(onnx::TensorProto& tensor) {
    constexpr std::array kWidths{0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8};
    if (random_() % 2 == 0) tensor.set_data_type(static_cast<int>(random_() % kWidths.size()));
    if (random_() % 2 == 0) change(*tensor.mutable_dims());
    size_t bytes = kWidths.at(static_cast<size_t>(tensor.data_type()) % kWidths.size());
    for (const int64_t size : tensor.dims()) bytes *= size;
    tensor.mutable_raw_data()->resize(bytes % 1024, static_cast<char>(random_()));
  }

  std::minstd_rand random_;
};

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  onnx::ModelProto model;
  if (seed % 4 == 0 || !model.ParseFromArray(data, static_cast<int>(size)))
    return LLVMFuzzerMutate(data, size, most);
  Mutator(seed).change(*model.mutable_graph());
  const std::string bytes = model.SerializeAsString();
  return bytes.size() > most ? size : bytes.copy(reinterpret_cast<char*>(data), most);
}
