// Distillation of the scales (as in EfficientQAT, Chen et al., 2024). The codes stay, and Adam moves the
// weights' scales until the model's output is nearest the float model's. A language model first writes more
// text like the data, since a few thousand tokens are soon learnt by heart.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/randperm.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "steps/choice.h"
#include "steps/scale_student.h"
#include "wrapq/core/error.h"
#include "wrapq/core/pipeline.h"

namespace wrapq {
namespace {

inline double knob(const char* name, double usual) {
  const char* v = std::getenv(name);
  return v ? std::atof(v) : usual;
}

/// How far the model's first output is from the float model's, summed over rows, and the gradient of that.
struct Distance {
  Tensor value;
  Tensor gradient;
  /// What `value` is a fraction of: the number of predictions, or the float output's energy.
  double size = 0;
};

Distance distance_between(const Tensor& expected, const Tensor& output, bool are_logits) {
  if (!are_logits) {
    const Tensor difference = output - expected;
    return {difference.square().sum(), difference, expected.square().sum().item<double>()};
  }
  const Tensor wanted = expected.softmax(-1);
  const Tensor given = output.log_softmax(-1);
  const Tensor value = expected.log_softmax(-1).sub_(given).flatten().dot(wanted.flatten());
  return {value, given.exp_().sub_(wanted), static_cast<double>(output.numel()) / output.size(-1)};
}

/// Adam, with a rate that falls to zero in a straight line, so that the end is free of the steps' noise.
class Adam {
 public:
  Adam(const Tensor& values, int64_t steps)
      : values_(values), mean_(values.new_zeros(values.sizes())), square_(mean_.clone()), steps_(steps) {}

  void step(const Tensor& gradient) {
    const double kMeanDecay = knob("B1", 0.8);
    constexpr double kSquareDecay = 0.98;
    const double rate = knob("LR", 2e-3) * (1 - static_cast<double>(done_++) / static_cast<double>(steps_));
    mean_.lerp_(gradient, 1 - kMeanDecay);
    square_.lerp_(gradient * gradient, 1 - kSquareDecay);
    const Tensor spread = (square_ / (1 - std::pow(kSquareDecay, done_))).sqrt_().add_(1e-30);
    values_.addcdiv_(mean_, spread, -rate);
  }

 private:
  Tensor values_, mean_, square_;
  int64_t steps_;
  int64_t done_ = 0;
};

class Distill : public Step {
 public:
  void add_samples(ModelFit& fit, const Progress& progress) override {
    given_ = fit.fitted.size();
    if (fit.model.preparation()->held_out_was_fitted) return;
    const auto made = fit.model.sample_like(fit.fitted, knob("MADE", 256) / fit.peers.size(), progress);
    fit.fitted.insert(fit.fitted.end(), made.begin(), made.end());
  }

  void tune(ModelFit& fit, const Progress& progress) override {
    if (fit.model.preparation()->held_out_was_fitted)
      return fit.note({"distill", "model", false, "it needs four samples or more, to be judged on one"});
    ScaleStudent student(fit.model);
    if (student.log_factors.numel() == 0) {
      return fit.note({"distill", "model", false, "no step has rounded a weight whose scales can move"});
    }
    const double before = held_out_error(fit, student);
    const std::vector<Batch> lessons = lessons_of(fit);
    const auto steps = static_cast<int64_t>(knob("STEPS", 80));
    Adam adam(student.log_factors, steps);
    at::Generator random = at::detail::createCPUGenerator(0);
    const Tensor order = at::randperm(std::ssize(lessons), random, at::kLong);
    for (int64_t step = 0; step < steps; ++step) {
      Tensor gradient = student.log_factors.new_zeros(student.log_factors.sizes());
      if (!lessons.empty())
        gradient = gradient_on(fit.model, student, lessons[order[step % order.numel()].item<int64_t>()]);
      adam.step(fit.peers.sum(gradient.nan_to_num_(0, 0, 0)));
      if (progress) progress("distilling", step + 1, steps);
      if (knob("TRACE", 0) > 0 && step % 16 == 15)
        fmt::print(stderr, "{} {} -> {}\n", step, before, held_out_error(fit, student));
    }
    const double after = held_out_error(fit, student);
    const bool applied = after * kLeastGain < before;
    if (applied) student.adopt();
    fit.note({"distill", "model", applied, applied ? "the weights' scales" : "no gain on held-out samples",
              before, after});
  }

 private:
  /// The samples that the model wrote are short and of one length, so several make a batch.
  std::vector<Batch> lessons_of(const ModelFit& fit) const {
    const size_t kMadeInBatch = knob("BATCH", 4);
    std::vector<Batch> lessons(fit.fitted.begin(), fit.fitted.begin() + static_cast<int64_t>(given_));
    for (size_t first = given_; first < fit.fitted.size(); first += kMadeInBatch) {
      std::vector<Tensor> rows;
      for (size_t i = first; i < std::min(first + kMadeInBatch, fit.fitted.size()); ++i)
        rows.push_back(fit.fitted[i].args.at(0));
      lessons.emplace_back(at::cat(rows));
    }
    return lessons;
  }

  static Tensor float_output(Model& model, const Batch& batch) {
    const DisabledScope unrounded(quantizers(model));
    return model.run(copy_of(batch)).at(0).to(at::kFloat);
  }

  static Tensor gradient_on(Model& model, ScaleStudent& student, const Batch& batch) {
    const Tensor expected = float_output(model, batch);
    return student.gradient(batch, [&](const Tensor& output) {
      const Distance distance = distance_between(expected, output, model.gives_logits());
      return distance.gradient.div_(distance.size);
    });
  }

  static double held_out_error(ModelFit& fit, ScaleStudent& student) {
    const Tensor sums = at::zeros({2}, at::kDouble);
    for (const Batch& batch : fit.held_out) {
      const Distance distance =
          distance_between(float_output(fit.model, batch), student.output(batch), fit.model.gives_logits());
      sums[0] += distance.value.item<double>();
      sums[1] += distance.size;
    }
    const Tensor total = fit.peers.sum(sums);
    return (total[0] / total[1]).item<double>();
  }

  size_t given_ = 0;
};

const bool kDistillRegistered = register_step("distill", [] { return std::make_shared<Distill>(); });

}  // namespace
}  // namespace wrapq
