// Rotation (QuaRot, Ashkboos et al., 2024). An RMS norm without its gain commutes with an orthogonal matrix,
// so the residual stream can be rotated at no cost between its two ends. So can each head's values, and
// its queries and keys together.
#include <algorithm>
#include <set>

#include "steps/choice.h"
#include "steps/flat_matrix.h"

namespace wrapq {
namespace {

/// Mixes within blocks and then across them, which costs far less than one dense matrix.
Transform stream_rotation(int64_t width) {
  constexpr int64_t kLargestBlock = 128;
  const int64_t block = std::min(width & -width, kLargestBlock);
  Transform rotation{{ChannelOp::Kind::divide, random_signs(width)}};
  if (block > 1) rotation.push_back({ChannelOp::Kind::mix, flat_matrix(block)});
  if (block < width) rotation.push_back({ChannelOp::Kind::mix, flat_matrix(width / block), block});
  return rotation;
}

void append_ops(Transform& transform, const Transform& ops) {
  transform.insert(transform.end(), ops.begin(), ops.end());
}

/// Returns the operations that it adds for each token.
double rotate_stream(const ResidualStream& stream) {
  const int64_t width = stream.branches.front().writer->weight.size(0);
  const Transform rotation = stream_rotation(width);
  append_ops(stream.entry->transform, rotation);
  for (const auto& branch : stream.branches) {
    const Tensor gain =
        apply_transform(branch.gain->transform, branch.gain->constant->detach().to(at::kFloat)).cpu().clone();
    branch.gain->transform = {{ChannelOp::Kind::replace, gain.new_ones({width})}};
    for (Layer* reader : branch.readers) {
      reader->input_transform.push_back({ChannelOp::Kind::divide, gain});
      append_ops(reader->input_transform, rotation);
    }
    append_ops(branch.writer->output_transform, rotation);
  }
  double operations = 0;
  for (const ChannelOp& op : rotation)
    operations += 2.0 * static_cast<double>(width * (op.values.dim() == 2 ? op.values.size(0) : 1));
  return operations;
}

double rotate_heads(const ResidualStream& stream) {
  const ChannelOp mix{ChannelOp::Kind::mix, scrambling_matrix(stream.heads.front().width)};
  double operations = 0;
  for (const auto& heads : stream.heads) {
    heads.values->output_transform.push_back(mix);
    heads.output->input_transform.push_back(mix);
    // RoPE stands between these and their weights, so they are mixed at inference, and only where it matters.
    const auto& keys = heads.keys->quantizer;
    if (!keys || Format::named(keys->spec().format).bits > 8) continue;
    heads.queries->transform.push_back(mix);
    heads.keys->transform.push_back(mix);
    operations +=
        static_cast<double>(heads.width * (heads.output->weight.size(1) + heads.values->weight.size(0)));
  }
  return operations;
}

/// Every transform of a model, to go back to.
std::vector<std::pair<Transform*, Transform>> transforms_of(Model& model) {
  std::vector<std::pair<Transform*, Transform>> saved;
  for (Site* site : model.sites()) saved.emplace_back(&site->transform, site->transform);
  for (Layer* layer : model.layers()) {
    for (Transform* transform : {&layer->input_transform, &layer->output_transform})
      saved.emplace_back(transform, *transform);
  }
  return saved;
}

class Rotate : public Step {
 public:
  void begin(ModelFit& fit) override {
    const std::optional<ResidualStream> stream = fit.model.residual_stream();
    if (!stream || stream->branches.empty())
      return fit.note({"rotate", "model", false, "no known residual stream"});
    // Rotation is judged on what it changes. The writers' inputs, left to later steps, would drown that.
    std::set<const Site*> unjudged;
    double operations = 0;
    for (const auto& branch : stream->branches) {
      unjudged.insert(&branch.writer->input_site);
      operations += static_cast<double>(branch.writer->weight.numel());
      for (const Layer* reader : branch.readers) operations += static_cast<double>(reader->weight.numel());
    }
    const auto judged = [&](const Site& site) {
      const bool is_wide = Format::named(site.quantizer->spec().format).bits > 8;
      return !is_wide && site.role != Role::table && site.role != Role::other && !unjudged.contains(&site);
    };

    const double before = fit.error(judged);
    const auto saved = transforms_of(fit.model);
    const double added = rotate_stream(*stream) + rotate_heads(*stream);
    const double after = fit.error(judged);
    const bool applied = after * kLeastGain * price_of(added / operations) < before;
    if (!applied) {
      for (const auto& [transform, earlier] : saved) *transform = earlier;
    }
    fit.note({"rotate", "model", applied,
              applied ? "the residual stream and the heads" : "no gain worth its cost", before, after});
  }
};

const bool kRotateRegistered = register_step("rotate", [] { return std::make_shared<Rotate>(); });

}  // namespace
}  // namespace wrapq
