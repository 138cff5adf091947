// Cross-layer equalization (Nagel et al., 2019): a factor for each channel moves from the convolutions that
// write it to the layers that read it. It evens out ranges, and costs nothing at inference.
#include <ATen/TensorOperators.h>
#include <ATen/ops/ones_like.h>

#include <map>

#include "steps/channel_records.h"
#include "steps/choice.h"
#include "wrapq/core/error.h"

namespace wrapq {
namespace {

/// Rounding to steps of 1 leaves this variance.
constexpr double kNoiseOfStep = 1.0 / 12;
/// Relative to the typical channel. A dead one counts as small, not as nothing.
constexpr double kLeastSize = 0.05;

const Spec* spec_of(const Site& site) { return site.quantizer ? &site.quantizer->spec() : nullptr; }

/// A weight as [out, in of a group, kernel].
Tensor by_channels(const Layer& layer) {
  const Tensor weight = layer.float_weight().detach().cpu();
  return weight.reshape({weight.size(0), weight.size(1), -1});
}

/// Sums or maxima of `values`, [out, in of a group], for each input channel.
Tensor of_inputs(const Tensor& values, int64_t groups, bool maxima) {
  const Tensor grouped = values.unflatten(0, {groups, -1});
  return (maxima ? grouped.amax(1) : grouped.sum(1)).flatten();
}

/// Estimates the error that rounding leaves in a space's readers, from the channels' sizes alone.
class SpaceError {
 public:
  SpaceError(const ChannelSpace& space, const ChannelRecords& records) : records_(records) {
    for (const auto* layers : {&space.readers, &space.writers}) {
      for (const Layer* layer : *layers) {
        const Tensor weight = by_channels(*layer);
        Member member{layer, weight.abs().amax(2, true), weight.size(2)};
        if (layers == &space.readers) {
          const Tensor squares = of_inputs(weight.square().sum(2), layer->window.groups, false);
          member.energy = squares.dot(record(layer->input_site).mean_square).item<double>();
          member.sensitivity = (squares / member.energy).nan_to_num(0, 0);
          sensitivity_ = sensitivity_.defined() ? sensitivity_ + member.sensitivity : member.sensitivity;
        }
        (layers == &space.readers ? readers_ : writers_).push_back(std::move(member));
      }
    }
  }

  double operator()(const Tensor& factor) const {
    double error = 0;
    for (const Member& reader : readers_) {
      const Site& input = reader.layer->input_site;
      error += activation_noise(input, factor).dot(reader.sensitivity).item<double>();
      const Tensor peaks = absorb_transform({{ChannelOp::Kind::divide, factor}}, reader.peaks);
      const Tensor noise = weight_noise(reader, peaks, record(input).mean_square / factor.square());
      if (reader.energy > 0) error += noise.sum().item<double>() / reader.energy;
    }
    for (const Member& writer : writers_) {
      const Site& output = writer.layer->output_site;
      const Tensor peaks = writer.peaks / factor.view({-1, 1, 1});
      Tensor noise =
          weight_noise(writer, peaks, record(writer.layer->input_site).mean_square) * factor.square();
      // One that shares a reader's quantizer is counted there.
      if (output.quantizer && output.quantizer->name() == output.name)
        noise += activation_noise(output, factor);
      error += noise.dot(sensitivity_).item<double>();
    }
    return error / static_cast<double>(readers_.size());
  }

  /// The largest size of each channel in the activations, the readers' weights and the writers'.
  std::array<Tensor, 3> peaks() const {
    std::array<Tensor, 3> found;
    const auto add = [](Tensor& most, const Tensor& sizes) {
      most = most.defined() ? most.maximum(sizes) : sizes;
    };
    const auto relative = [](const Tensor& sizes) { return (sizes / sizes.max()).nan_to_num(0); };
    for (const Member& reader : readers_) {
      const ChannelRecord& input = record(reader.layer->input_site);
      add(found[0], relative(input.high.maximum(-input.low)));
      add(found[1], relative(of_inputs(reader.peaks.squeeze(2), reader.layer->window.groups, true)));
    }
    for (const Member& writer : writers_) add(found[2], relative(writer.peaks.flatten(1).amax(1)));
    for (Tensor& sizes : found)
      sizes = (sizes / sizes.masked_fill(sizes == 0, NAN).nanmedian()).nan_to_num(1).clamp_min(kLeastSize);
    // A channel that is quiet in these samples may fire on others. Raised, it would pass a fixed range.
    found[0].clamp_min_(1);
    return found;
  }

 private:
  struct Member {
    const Layer* layer;
    /// Of each kernel, [out, in of a group, 1].
    Tensor peaks;
    int64_t kernel;
    double energy = 0;
    /// What noise in each input channel adds to the error.
    Tensor sensitivity;
  };

  const ChannelRecord& record(const Site& site) const { return records_.at(&site); }

  Tensor activation_noise(const Site& site, const Tensor& factor) const {
    const Spec* spec = spec_of(site);
    if (spec == nullptr || spec->granularity != Granularity::tensor ||
        !Format::named(spec->format).is_integer())
      return factor * 0;
    const ChannelRecord& seen = record(site);
    const Tensor step = scaling_for({(seen.low / factor).min(), (seen.high / factor).max()}, *spec).scale;
    // Zeros are rounded exactly, and no channel can lose more than it has.
    return ((step * factor).square() * seen.nonzero * kNoiseOfStep).minimum(seen.mean_square);
  }

  /// For each output.
  static Tensor weight_noise(const Member& member, const Tensor& peaks, const Tensor& mean_squares) {
    const Spec* spec = spec_of(member.layer->weight_site);
    const Tensor rows = peaks.flatten(1).amax(1);
    if (spec == nullptr || !Format::named(spec->format).is_integer()) return rows * 0;
    const Tensor reach = spec->granularity == Granularity::tensor ? rows.max().expand_as(rows) : rows;
    const Tensor step = reach / Format::named(spec->format).highest();
    const int64_t groups = member.layer->window.groups;
    const Tensor energy = mean_squares.view({groups, -1}).sum(1).repeat_interleave(rows.numel() / groups);
    return step.square() * energy * (kNoiseOfStep * static_cast<double>(member.kernel));
  }

  const ChannelRecords& records_;
  std::vector<Member> readers_;
  std::vector<Member> writers_;
  Tensor sensitivity_;
};

std::vector<const Site*> sites_in(const ChannelSpace& space) {
  std::vector<const Site*> sites;
  for (const Layer* reader : space.readers) sites.push_back(&reader->input_site);
  for (const Layer* writer : space.writers) {
    sites.push_back(&writer->input_site);
    if (writer->output_site.quantizer) sites.push_back(&writer->output_site);
  }
  return sites;
}

StepNote equalize(const ChannelSpace& space, ChannelRecords& records) {
  StepNote note{"equalize", space.writers.front()->name, false, "no gain worth its cost"};
  const SpaceError error(space, records);
  const auto [activations, readers, writers] = error.peaks();
  Tensor best = at::ones_like(activations);
  note.error_before = note.error_after = error(best);
  const auto offer = [&](const Tensor& factor, const std::string& detail) {
    const double after = error(factor);
    if (!(after < note.error_after && after * kLeastGain < note.error_before)) return;
    best = factor;
    note = {note.step, note.place, true, detail, note.error_before, after};
  };
  for (const double strength : {0.25, 0.5, 0.75, 1.0}) {
    const std::string detail = fmt::format("activations at strength {}", strength);
    offer(activations.pow(strength), detail);
    offer(activations.pow(strength) / readers.pow(1 - strength), detail + ", against the weights");
  }
  offer((writers / readers).sqrt(), "weights against weights");
  if (!note.applied) return note;
  for (Layer* reader : space.readers) {
    reader->input_transform.push_back({ChannelOp::Kind::divide, best});
    records.at(&reader->input_site).divide(best);
  }
  for (Layer* writer : space.writers) writer->divide_outputs(best);
  return note;
}

class Equalize : public Step {
 public:
  void begin(ModelFit& fit) override {
    const std::vector<ChannelSpace> spaces = fit.model.channel_spaces();
    if (spaces.empty()) return fit.note({"equalize", "model", false, "no known chain of convolutions"});
    std::vector<const Site*> sites;
    for (const ChannelSpace& space : spaces) std::ranges::copy(sites_in(space), std::back_inserter(sites));
    ChannelRecords records = record_channels(fit, sites);
    for (const ChannelSpace& space : spaces) {
      const bool was_reached =
          std::ranges::all_of(sites_in(space), [&](const Site* site) { return records.contains(site); });
      if (was_reached) fit.note(equalize(space, records));
    }
  }
};

const bool kEqualizeRegistered = register_step("equalize", [] { return std::make_shared<Equalize>(); });

}  // namespace
}  // namespace wrapq
