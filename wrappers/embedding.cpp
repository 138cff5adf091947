#include "wrapq/wrappers/embedding.h"

#include <ATen/ops/embedding.h>
#include <torch/nn/modules/embedding.h>

#include "wrapq/core/error.h"

namespace wrapq {
namespace {

void check_ids(const Tensor& ids, int64_t entries) {
  if (ids.scalar_type() != at::kLong && ids.scalar_type() != at::kInt) {
    fail("token ids must be int64 or int32, and these are {}.", c10::toString(ids.scalar_type()));
  }
  if (!ids.is_cpu() || ids.numel() == 0 || Tap::current() != nullptr) return;
  const auto lowest = ids.min().item<int64_t>();
  const auto highest = ids.max().item<int64_t>();
  if (lowest < 0 || highest >= entries) {
    fail("the token id {} is outside the embedding's {} entries. Use the model's own tokenizer.",
         lowest < 0 ? lowest : highest, entries);
  }
}

}  // namespace

QuantEmbeddingImpl::QuantEmbeddingImpl(const torch::nn::Embedding& embedding)
    : QuantEmbeddingImpl(embedding->weight, embedding->options.padding_idx()) {
  if (embedding->options.max_norm())
    fail("QuantEmbedding does not implement max_norm, which rewrites the table.");
}

QuantEmbeddingImpl::QuantEmbeddingImpl(Tensor weight, std::optional<int64_t> padding_index)
    : WeightedWrapper("QuantEmbedding", Layer::Kind::embedding, std::move(weight), {}),
      padding_index_(padding_index) {}

Tensor QuantEmbeddingImpl::forward(const Tensor& ids, std::optional<at::ScalarType> dtype) {
  check_ids(ids, weight().size(0));
  note_call();
  const at::ScalarType type = dtype.value_or(weight().scalar_type());
  if (needs_plain_ops(ids)) {
    return layer_.output_site(at::embedding(effective_weight(type), ids, padding_index_.value_or(-1)));
  }
  if (!layer_.weight_site.rounds()) return layer_.output_site(at::embedding(weight(), ids).to(type));

  // Only the rows that are read become floats.
  const Tensor values = current_codes()->dequantized_rows(ids.flatten().to(weight().device()), type);
  std::vector<int64_t> shape = ids.sizes().vec();
  shape.push_back(weight().size(1));
  return layer_.output_site(values.view(shape));
}

}  // namespace wrapq
