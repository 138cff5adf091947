#pragma once

#include <optional>

#include "wrapq/wrappers/weighted.h"

namespace torch::nn {
class Embedding;
}

namespace wrapq {

/// An embedding table, quantized by rows.
class WRAPQ_API QuantEmbeddingImpl : public WeightedWrapper {
 public:
  explicit QuantEmbeddingImpl(const torch::nn::Embedding& embedding);
  /// `weight` is [entries, width]. The row at `padding_index` gets no gradient.
  explicit QuantEmbeddingImpl(Tensor weight, std::optional<int64_t> padding_index = {});

  /// The rows for `ids`, of type `dtype` or else the weight's.
  Tensor forward(const Tensor& ids, std::optional<at::ScalarType> dtype = {});

 private:
  std::optional<int64_t> padding_index_;
};
TORCH_MODULE(QuantEmbedding);

}  // namespace wrapq
