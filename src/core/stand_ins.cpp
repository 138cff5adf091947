#include "core/stand_ins.h"

#include <utility>

#include "core/devices.h"

namespace wrapq {
namespace {

Tensor on_device(const Tensor& tensor, at::Device device) {
  return tensor.defined() ? tensor.detach().to(device) : tensor;
}

}  // namespace

StandIns::~StandIns() {
  for (const auto* entries : {&previous_, &latest_}) {
    for (const Entry& entry : *entries) entry.layer->stand_in.reset();
  }
}

void StandIns::enter(const Group& group, at::Device device) {
  for (const Entry& entry : previous_) entry.layer->stand_in.reset();
  previous_ = std::exchange(latest_, {});
  for (Layer* layer : group.layers) {
    layer->stand_in = {layer->float_weight(device).detach(), on_device(layer->float_bias(), device)};
    latest_.push_back({layer, *layer->stand_in, *layer->stand_in});
  }
}

void StandIns::update(const Tensor& weight, bool rounded) {
  int64_t first = 0;
  for (Entry& entry : latest_) {
    const Layer& layer = *entry.layer;
    entry.exact = {weight.narrow(0, first, layer.weight.size(0)),
                   on_device(layer.float_bias(), weight.device())};
    first += layer.weight.size(0);
    const Quantizer* quantizer = layer.weight_site.quantizer.get();
    entry.rounded =
        !rounded || quantizer == nullptr || !quantizer->has_codes()
            ? entry.exact
            : Layer::StandIn{codes_on(weight.device(), layer.weight_site.quantizer)->dequantized(),
                             on_device(layer.corrected_bias(), weight.device())};
  }
}

void StandIns::choose(bool rounded) {
  for (const auto* entries : {&previous_, &latest_}) {
    for (const Entry& entry : *entries) entry.layer->stand_in = rounded ? entry.rounded : entry.exact;
  }
}

}  // namespace wrapq
