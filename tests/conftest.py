"""Tiny seeded models of the five decoder families, and checkpoints of them."""

import pytest
import torch

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "qwen3_vl"]
VOCABULARY = 128
IMAGE_TOKEN, VISION_START, VISION_END, VIDEO_TOKEN = 124, 125, 126, 127

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
# What sets each family apart. No RoPE base is the default, so reading the wrong one shows.
TRAITS = {
    "llama": {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "mistral": {"sliding_window": 6, "rope_parameters": {"rope_type": "default", "rope_theta": 2000.0}},
    "qwen2": {"rope_parameters": {"rope_type": "default", "rope_theta": 3000.0}},
    "qwen3": {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 4000.0}},
    "qwen3_vl": {
        "head_dim": 16,
        "num_hidden_layers": 3,
        "rope_parameters": {"rope_type": "default", "rope_theta": 700.0, "mrope_section": [4, 2, 2]},
    },
}
VISION = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "patch_size": 2,
    "temporal_patch_size": 1,
    "spatial_merge_size": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [0, 1],
}


def build_model(family="llama", auto_class=None, seed=0, **changes):
    import transformers

    settings = SIZES | TRAITS[family] | changes
    if family == "qwen3_vl":
        config = transformers.Qwen3VLConfig(
            text_config=settings,
            vision_config=VISION,
            image_token_id=IMAGE_TOKEN,
            video_token_id=VIDEO_TOKEN,
            vision_start_token_id=VISION_START,
            vision_end_token_id=VISION_END,
        )
    else:
        config = transformers.AutoConfig.for_model(family, **settings)
    default = "AutoModelForImageTextToText" if family == "qwen3_vl" else "AutoModelForCausalLM"
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = getattr(transformers, auto_class or default).from_config(config)
        # transformers starts gains at 1, biases at 0 and matrices so small that attention is uniform.
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            elif name.endswith("bias"):
                parameter.normal_(0, 0.2)
            else:
                parameter.uniform_(0.5, 1.5)
    return model.eval()


def write_tokenizer(folder):
    """One token for each of the words w4 to w123. Any other word is unknown."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{index}" for index in range(4, IMAGE_TOKEN))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="session")
def make_model():
    """make_model(family="llama", auto_class=None, seed=0, **config) gives a new transformers model."""
    return build_model


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def tiny_model(family):
    """A transformers model of each family in turn."""
    return build_model(family)


@pytest.fixture
def llama():
    return build_model("llama")


@pytest.fixture(scope="session")
def make_ids():
    """make_ids(batch=2, length=12, seed=0) gives token ids without special tokens."""

    def make(batch=2, length=12, seed=0):
        return torch.randint(4, IMAGE_TOKEN, (batch, length), generator=torch.Generator().manual_seed(seed))

    return make


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of the `llama` fixture's model, with a tokenizer. Tests that alter it copy it first."""
    folder = tmp_path_factory.mktemp("tiny-llama")
    build_model("llama").save_pretrained(folder)
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def sqnr():
    """sqnr(expected, actual) in dB, computed without wrapq."""

    def measure(expected, actual):
        expected, actual = (torch.as_tensor(side).detach().double() for side in (expected, actual))
        assert expected.shape == actual.shape
        return float(10 * torch.log10(expected.square().sum() / (actual - expected).square().sum()))

    return measure


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=[{"steps": []}, {}], ids=["plain", "steps"])
def both_ways(request):
    """A recipe's keywords for plain rounding, and then for the preset's steps."""
    return request.param
