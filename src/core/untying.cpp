#include "core/untying.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "core/rows.h"
#include "wrapq/core/gemm.h"

namespace wrapq {
namespace {

/// Noise of variance v in the logits raises the perplexity by about v / 2. This much is worth a second table.
constexpr double kHarmfulRise = 0.005;
constexpr int64_t kTrialRows = 256;
constexpr int64_t kTrialOutputs = 2048;

class HeadInput : public Tap {
 public:
  explicit HeadInput(const Layer& head) : head_(head) {}

  Tensor visit(const Site& site, const Tensor& x) override {
    if (&site == &head_.input_site && x.numel() > 0) rows = input_rows(head_, x, kTrialRows);
    return x;
  }

  Tensor rows;

 private:
  const Layer& head_;
};

double perplexity_rise(ModelFit& fit, const Layer& head) {
  const Tensor sums = at::zeros({2}, at::kDouble);
  HeadInput input(head);
  if (!fit.fitted.empty()) fit.model.run(copy_of(fit.fitted.front()));
  if (input.rows.defined()) {
    const Tensor chosen = spread_indices(head.weight.size(0), kTrialOutputs, head.weight.device());
    const Tensor weight = head.weight.detach().index_select(0, chosen).to(at::kFloat);
    const Tensor miss = round_on_own_range(weight, head.weight_site.quantizer->spec()) - weight;
    sums[0] += fast_linear(input.rows, miss).square().mean().item<double>() / 2;
    sums[1] += 1;
  }
  const Tensor total = fit.peers.sum(sums);
  return (total[0] / total[1]).nan_to_num(0).item<double>();
}

/// Gives `sites` a new quantizer like the one that they have.
void set_apart(const std::vector<Site*>& sites) {
  const auto own = std::make_shared<Quantizer>(sites.front()->name, sites.front()->quantizer->spec());
  for (Site* site : sites) {
    std::erase(site->quantizer->aliases, site->name);
    if (site != sites.front()) own->aliases.push_back(site->name);
    site->quantizer = own;
  }
}

}  // namespace

void untie_harmed_heads(ModelFit& fit) {
  // A decoder conditions its head's input through the norm before it, and keeps the tie.
  if (fit.model.is_sequential()) return;
  for (Layer* head : fit.model.layers()) {
    Site& site = head->weight_site;
    const bool is_head = head->kind == Layer::Kind::linear && site.role == Role::table;
    if (!is_head || !site.quantizer || !site.quantizer->enabled || site.quantizer->aliases.empty()) continue;
    const double rise = perplexity_rise(fit, *head);
    const bool is_harmed = rise > kHarmfulRise;
    fit.note({"untie", head->name, is_harmed, is_harmed ? "codes of its own" : "no gain worth a second table",
              rise, is_harmed ? 0 : rise});
    if (!is_harmed) continue;
    std::vector<Site*> others = fit.model.sites();
    std::erase_if(others,
                  [&](const Site* other) { return other == &site || other->quantizer != site.quantizer; });
    set_apart(site.quantizer->name() == site.name ? others : std::vector{&site});
  }
}

}  // namespace wrapq
