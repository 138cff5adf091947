// The wrappers that the package's shells are built over.
#include <algorithm>
#include <array>

#include "bindings.h"
#include "wrapq/wrappers/conv.h"
#include "wrapq/wrappers/identity.h"
#include "wrapq/wrappers/layer_norm.h"
#include "wrapq/wrappers/text/text_model.h"

namespace wrapq::python {
namespace {

template <class Impl>
using WrapperClass = py::class_<Impl, Wrapper, std::shared_ptr<Impl>>;
using TensorPair = std::pair<Tensor, Tensor>;
using Cache = std::optional<KvCache*>;

/// Keeps wrappers in step with the parameter dicts of their shells, whose entries Python may swap at any
/// time.
class ParameterLinks {
 public:
  void add(const std::shared_ptr<Wrapper>& wrapper, const py::object& parameters) {
    for (const auto& name : wrapper->named_parameters(/*recurse=*/false).keys()) {
      links_.push_back({wrapper, name, py::str(name), parameters});
    }
  }

  void rebind() const {
    for (const auto& link : links_) {
      py::detail::make_caster<Tensor> tensor;
      PyObject* parameter = PyDict_GetItem(link.parameters.ptr(), link.key.ptr());
      if (parameter == nullptr || !tensor.load(parameter, /*convert=*/false)) {
        fail("{} has lost its parameter '{}'. Change a model's structure before preparing it.",
             link.wrapper->name(), link.name);
      }
      link.wrapper->rebind(link.name, tensor);
    }
  }

 private:
  struct Link {
    std::shared_ptr<Wrapper> wrapper;
    std::string name;
    py::str key;
    py::object parameters;
  };
  std::vector<Link> links_;
};

/// The nearest wrappers below `module`, by their dotted names.
void find_inner_wrappers(const torch::nn::Module& module, const std::string& prefix,
                         std::vector<std::pair<std::string, std::shared_ptr<Wrapper>>>& found) {
  for (const auto& child : module.named_children()) {
    if (auto wrapper = std::dynamic_pointer_cast<Wrapper>(child.value())) {
      found.emplace_back(prefix + child.key(), std::move(wrapper));
    } else {
      find_inner_wrappers(*child.value(), prefix + child.key() + ".", found);
    }
  }
}

void bind_wrapper(py::module_& module) {
  py::class_<Wrapper, std::shared_ptr<Wrapper>>(module, "Wrapper",
                                                "A C++ module whose tensors can be quantized.")
      .def("own_parameters",
           [](const Wrapper& self) { return self.named_parameters(/*recurse=*/false).pairs(); })
      .def("inner_wrappers",
           [](const Wrapper& self) {
             std::vector<std::pair<std::string, std::shared_ptr<Wrapper>>> found;
             find_inner_wrappers(self, "", found);
             return found;
           })
      .def_property_readonly(
          "layer",
          [](Wrapper& self) { return self.layer() != nullptr ? std::optional(self.layer()) : std::nullopt; },
          py::return_value_policy::reference_internal)
      .def(
          "site_name",
          [](const Wrapper& self, const std::string& own) {
            const auto found =
                std::ranges::find(self.sites(), own, [](const auto& entry) { return entry.first; });
            return found != self.sites().end() ? std::optional(found->second->name) : std::nullopt;
          },
          "own"_a, "The whole name of one of its own sites.")
      .def_property_readonly("prepared", [](const Wrapper& self) { return self.preparation != nullptr; });
  py::class_<ParameterLinks>(module, "ParameterLinks")
      .def(py::init<>())
      .def("add", &ParameterLinks::add, "wrapper"_a, "parameters"_a)
      .def("rebind", &ParameterLinks::rebind);
}

void bind_layers(py::module_& module) {
  using Sizes = std::vector<int64_t>;
  py::class_<ConvOptions>(module, "ConvOptions", "A convolution's settings, with one entry a spatial axis.")
      .def(py::init<Sizes, Sizes, Sizes, Sizes, int64_t, bool, bool, std::string>(), "stride"_a, "padding"_a,
           "dilation"_a, "output_padding"_a, "groups"_a, "transposed"_a, "same_padding"_a, "padding_mode"_a)
      .def_readonly("stride", &ConvOptions::stride)
      .def_readonly("padding", &ConvOptions::padding)
      .def_readonly("dilation", &ConvOptions::dilation)
      .def_readonly("output_padding", &ConvOptions::output_padding)
      .def_readonly("groups", &ConvOptions::groups)
      .def_readonly("transposed", &ConvOptions::transposed)
      .def_readonly("padding_mode", &ConvOptions::padding_mode);
  WrapperClass<QuantLinearImpl>(module, "QuantLinear")
      .def(py::init([](const Tensor& weight, const MaybeTensor& bias) {
             return std::make_shared<QuantLinearImpl>(weight, or_undefined(bias));
           }),
           "weight"_a, "bias"_a)
      .def("mark_as_head", &QuantLinearImpl::mark_as_head)
      .def("forward", &QuantLinearImpl::forward, "x"_a, Work());
  WrapperClass<QuantEmbeddingImpl>(module, "QuantEmbedding")
      .def(py::init<Tensor, std::optional<int64_t>>(), "weight"_a, "padding_index"_a)
      .def("forward", &QuantEmbeddingImpl::forward, "ids"_a, "dtype"_a = py::none(), Work());
  WrapperClass<QuantConvImpl>(module, "QuantConv")
      .def(py::init([](const Tensor& weight, const MaybeTensor& bias, const ConvOptions& options) {
             return std::make_shared<QuantConvImpl>(weight, or_undefined(bias), options);
           }),
           "weight"_a, "bias"_a, "options"_a)
      .def_property_readonly("options", [](const QuantConvImpl& self) { return self.options(); })
      .def_property_readonly("outer_padding", &QuantConvImpl::outer_padding)
      .def("forward", &QuantConvImpl::forward, "x"_a, Work());
  WrapperClass<QuantLayerNormImpl>(module, "QuantLayerNorm")
      .def(py::init(
               [](const Sizes& shape, const MaybeTensor& weight, const MaybeTensor& bias, double epsilon) {
                 return std::make_shared<QuantLayerNormImpl>(shape, or_undefined(weight), or_undefined(bias),
                                                             epsilon);
               }),
           "shape"_a, "weight"_a, "bias"_a, "epsilon"_a)
      .def("forward", &QuantLayerNormImpl::forward, "x"_a, Work());
  WrapperClass<QuantRMSNormImpl>(module, "QuantRMSNorm")
      .def(py::init<Tensor, double>(), "weight"_a, "epsilon"_a)
      .def("forward", &QuantRMSNormImpl::forward, "x"_a, Work());
  WrapperClass<QuantActivationImpl>(module, "QuantActivation")
      .def(py::init<std::string>(), "function"_a)
      .def("forward", &QuantActivationImpl::forward, "x"_a, Work());
  WrapperClass<QuantIdentityImpl>(module, "QuantIdentity")
      .def(py::init([](const std::string& role) {
             static const std::map<std::string, Role> roles{{"input", Role::input},
                                                            {"attention", Role::attention},
                                                            {"cache", Role::cache},
                                                            {"other", Role::other},
                                                            {"optional", Role::optional}};
             if (!roles.contains(role))
               fail("a role is 'input', 'attention', 'cache', 'other' or 'optional', not '{}'.", role);
             return std::make_shared<QuantIdentityImpl>(roles.at(role));
           }),
           "role"_a)
      .def("forward", &QuantIdentityImpl::forward, "x"_a, Work());
}

auto fields_of(RopeConfig& c) {
  return std::tie(c.theta, c.factor, c.original_length, c.low_frequency_factor, c.high_frequency_factor,
                  c.beta_fast, c.beta_slow, c.truncate, c.attention_factor, c.sections);
}

auto fields_of(TextConfig& c) {
  return std::tie(c.model_type, c.vocab_size, c.hidden_size, c.intermediate_size, c.layers, c.heads,
                  c.kv_heads, c.head_dim, c.max_positions, c.norm_epsilon, c.activation, c.qkv_bias,
                  c.output_bias, c.mlp_bias, c.qk_norm, c.tied_head, c.windows, c.bos_token, c.eos_tokens);
}

template <class... Fields>
void assign_fields(std::tuple<Fields&...> fields, const py::handle& values) {
  fields = values.cast<std::tuple<Fields...>>();
}

py::tuple config_state(const TextConfig& config) {
  TextConfig copy = config;
  return py::make_tuple(fields_of(copy), fields_of(copy.rope), static_cast<int>(copy.rope.kind));
}

TextConfig config_from_state(const py::tuple& state) {
  TextConfig config;
  assign_fields(fields_of(config), state[0]);
  assign_fields(fields_of(config.rope), state[1]);
  config.rope.kind = static_cast<RopeConfig::Kind>(state[2].cast<int>());
  return config;
}

void bind_text_config(py::module_& module) {
  static constexpr std::array kKinds{"plain", "linear", "llama3", "yarn"};
  py::class_<RopeConfig>(module, "RopeConfig", "Rotary position embedding, with every default filled in.")
      .def_property_readonly("kind",
                             [](const RopeConfig& self) { return kKinds.at(static_cast<size_t>(self.kind)); })
      .def_readonly("theta", &RopeConfig::theta)
      .def_readonly("factor", &RopeConfig::factor)
      .def_readonly("original_length", &RopeConfig::original_length)
      .def_readonly("low_frequency_factor", &RopeConfig::low_frequency_factor)
      .def_readonly("high_frequency_factor", &RopeConfig::high_frequency_factor)
      .def_readonly("beta_fast", &RopeConfig::beta_fast)
      .def_readonly("beta_slow", &RopeConfig::beta_slow)
      .def_readonly("truncate", &RopeConfig::truncate)
      .def_readonly("attention_factor", &RopeConfig::attention_factor)
      .def_readonly("sections", &RopeConfig::sections);
  py::class_<TextConfig>(module, "TextConfig",
                         "A decoder of the Llama, Mistral, Qwen2, Qwen3 or Qwen3-VL family.")
      .def_static("from_json", &TextConfig::from_json, "text"_a)
      .def(py::pickle(&config_state, &config_from_state))
      .def_readonly("model_type", &TextConfig::model_type)
      .def_readonly("vocab_size", &TextConfig::vocab_size)
      .def_readonly("hidden_size", &TextConfig::hidden_size)
      .def_readonly("intermediate_size", &TextConfig::intermediate_size)
      .def_readonly("layers", &TextConfig::layers)
      .def_readonly("heads", &TextConfig::heads)
      .def_readonly("kv_heads", &TextConfig::kv_heads)
      .def_readonly("head_dim", &TextConfig::head_dim)
      .def_readonly("max_positions", &TextConfig::max_positions)
      .def_readonly("norm_epsilon", &TextConfig::norm_epsilon)
      .def_readonly("activation", &TextConfig::activation)
      .def_readonly("qkv_bias", &TextConfig::qkv_bias)
      .def_readonly("output_bias", &TextConfig::output_bias)
      .def_readonly("mlp_bias", &TextConfig::mlp_bias)
      .def_readonly("qk_norm", &TextConfig::qk_norm)
      .def_readwrite("tied_head", &TextConfig::tied_head)
      .def_readonly("windows", &TextConfig::windows)
      .def_readonly("rope", &TextConfig::rope)
      .def_readonly("bos_token", &TextConfig::bos_token)
      .def_readonly("eos_tokens", &TextConfig::eos_tokens);
}

class PythonKvCache : public KvCache {
 public:
  using KvCache::KvCache;

  int64_t length(int64_t layer) const override { PYBIND11_OVERRIDE(int64_t, KvCache, length, layer); }
  Span span(int64_t layer, int64_t new_tokens) const override {
    if (const py::gil_scoped_acquire gil; const auto method = py::get_override<KvCache>(this, "span")) {
      const auto [first, count] = method(layer, new_tokens).cast<std::pair<int64_t, int64_t>>();
      return {first, count};
    }
    return KvCache::span(layer, new_tokens);
  }
  Entry update(int64_t layer, const Tensor& keys, const Tensor& values) override {
    PYBIND11_OVERRIDE(Entry, KvCache, update, layer, keys, values);
  }
};

void bind_kv_cache(py::module_& module) {
  py::class_<KvCache, PythonKvCache>(module, "KvCache", "The keys and values of earlier tokens.")
      .def(py::init<>())
      .def(py::init<std::vector<KvCache::Entry>>(), "entries"_a)
      .def("length", &KvCache::length, "layer"_a, "How many tokens the layer has seen.")
      .def(
          "span",
          [](const KvCache& self, int64_t layer, int64_t new_tokens) {
            const auto span = self.span(layer, new_tokens);
            return std::pair(span.first, span.count);
          },
          "layer"_a, "new_tokens"_a, "The first position that update will return, and how many.")
      .def("update", &KvCache::update, "layer"_a, "keys"_a, "values"_a)
      .def_property_readonly("entries", &KvCache::entries);
}

RopeTables tables_from(const std::optional<TensorPair>& tables) {
  return tables ? RopeTables{tables->first, tables->second} : RopeTables{};
}

void bind_positions(py::module_& module) {
  WrapperClass<QuantRotaryEmbeddingImpl>(module, "QuantRotaryEmbedding")
      .def(py::init<const RopeConfig&, int64_t>(), "config"_a, "head_dim"_a)
      .def(
          "forward",
          [](QuantRotaryEmbeddingImpl& self, const Tensor& like, const Tensor& positions) {
            const auto tables = self.forward(like, positions);
            return TensorPair(tables.cos, tables.sin);
          },
          "like"_a, "positions"_a, Work());
  WrapperClass<QuantCausalMaskImpl>(module, "QuantCausalMask")
      .def(py::init<>())
      .def(
          "forward",
          [](QuantCausalMaskImpl& self, const Tensor& hidden, const MaybeTensor& mask,
             const MaybeTensor& positions, Cache cache, int64_t layer, int64_t window) {
            const MaskRequest request{
                or_undefined(mask),      or_undefined(positions), cache.value_or(nullptr), layer, window,
                /*explicit_scores=*/true};
            return self.forward(hidden, request).additive;
          },
          "hidden"_a, "attention_mask"_a, "positions"_a, "cache"_a, "layer"_a, "window"_a, Work());
  module.def(
      "apply_rope",
      [](const Tensor& x, const TensorPair& tables) { return apply_rope(x, tables_from(tables)); }, "x"_a,
      "tables"_a, Work());
  module.def(
      "real_tokens",
      [](const MaybeTensor& mask, int64_t past, int64_t length) {
        return or_none(real_tokens(or_undefined(mask), past, length));
      },
      "attention_mask"_a, "past"_a, "length"_a, Work());
}

void bind_blocks(py::module_& module) {
  WrapperClass<QuantMlpImpl>(module, "QuantMlp")
      .def(py::init([](const TextConfig& config, const TensorMap& tensors) {
             return std::make_shared<QuantMlpImpl>(config, Weights(tensors));
           }),
           "config"_a, "tensors"_a)
      .def("forward", &QuantMlpImpl::forward, "hidden"_a, Work());
  WrapperClass<QuantAttentionImpl>(module, "QuantAttention")
      .def(py::init([](const TextConfig& config, int64_t layer, const TensorMap& tensors) {
             return std::make_shared<QuantAttentionImpl>(config, Weights(tensors), layer);
           }),
           "config"_a, "layer"_a, "tensors"_a)
      .def(
          "forward",
          [](QuantAttentionImpl& self, const Tensor& hidden, const TensorPair& tables, const Tensor& mask,
             Cache cache) {
            return self.forward(hidden, tables_from(tables), {mask}, cache.value_or(nullptr));
          },
          "hidden"_a, "tables"_a, "additive_mask"_a, "cache"_a, Work());
  WrapperClass<QuantDecoderLayerImpl>(module, "QuantDecoderLayer")
      .def(py::init([](const TextConfig& config, int64_t index, const TensorMap& tensors) {
             return std::make_shared<QuantDecoderLayerImpl>(config, Weights(tensors), index);
           }),
           "config"_a, "index"_a, "tensors"_a)
      .def(
          "forward",
          [](QuantDecoderLayerImpl& self, const Tensor& hidden, const MaybeTensor& mask,
             const MaybeTensor& positions, Cache cache, const std::optional<TensorPair>& tables) {
            return self.forward(hidden, or_undefined(mask), or_undefined(positions), cache.value_or(nullptr),
                                tables_from(tables));
          },
          "hidden"_a, "attention_mask"_a, "position_ids"_a, "cache"_a, "tables"_a, Work());
}

void bind_text_model(py::module_& module) {
  py::class_<TextOutputs>(module, "TextOutputs", "What a text model computes before its head.")
      .def_readonly("last_hidden_state", &TextOutputs::last_hidden_state)
      .def_readonly("hidden_states", &TextOutputs::hidden_states);
  WrapperClass<QuantTextModelImpl>(module, "QuantTextModel")
      .def(py::init<TextConfig, const TensorMap&>(), "config"_a, "tensors"_a)
      .def_static(
          "from_pretrained",
          [](const std::filesystem::path& folder, at::ScalarType dtype) {
            return QuantTextModel::from_pretrained(folder, dtype).ptr();
          },
          "folder"_a, "dtype"_a, Work())
      .def_property_readonly("config", [](const QuantTextModelImpl& self) { return self.config(); })
      .def_property_readonly("prefix", &QuantTextModelImpl::prefix)
      .def(
          "forward",
          [](QuantTextModelImpl& self, const Tensor& ids, const MaybeTensor& mask,
             const MaybeTensor& positions, Cache cache) {
            return self.forward(ids, or_undefined(mask), or_undefined(positions), cache.value_or(nullptr));
          },
          "input_ids"_a, "attention_mask"_a, "position_ids"_a, "cache"_a, Work())
      .def(
          "decode",
          [](QuantTextModelImpl& self, const TensorMap& tensors, Cache cache, bool output_hidden_states) {
            auto inputs = TextInputs::from_batch(Batch({}, tensors));
            inputs.cache = cache.value_or(nullptr);
            inputs.output_hidden_states = output_hidden_states;
            return self.decode(inputs);
          },
          "inputs"_a, "cache"_a, "output_hidden_states"_a, Work());
  module.def("read_pretrained_weights", &read_pretrained_weights, "folder"_a, Work());
}

}  // namespace

void bind_wrappers(py::module_& module) {
  bind_wrapper(module);
  bind_layers(module);
  bind_text_config(module);
  bind_kv_cache(module);
  bind_positions(module);
  bind_blocks(module);
  bind_text_model(module);
}

}  // namespace wrapq::python
