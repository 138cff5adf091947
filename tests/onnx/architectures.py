"""Tiny models of many architectures, for none of which wrapq has code, and batches for them."""

import timm
import torch
import transformers as hf

VOCABULARY = 96
TEXT = {"vocab_size": VOCABULARY, "max_position_embeddings": 32}
ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
IMAGE = {"image_size": 32, "patch_size": 8}
BOTH_HALVES = {"d_model": 32} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SWIN = {"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4, "image_size": 32}
RESNET = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1]}


def ids(batch, length=12):
    return torch.randint(3, VOCABULARY, (batch, length))


def text(batch):
    mask = torch.ones(batch, 12, dtype=torch.long)
    mask[0, 9:] = 0
    return {"input_ids": ids(batch), "attention_mask": mask}


def translation(batch):
    return text(batch) | {"decoder_input_ids": ids(batch, 6)}


def image(batch):
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def picture(batch):
    return {"x": torch.randn(batch, 3, 32, 32)}


def speech(batch):
    return {"input_features": torch.randn(batch, 8, 24), "decoder_input_ids": ids(batch, 6)}


def sound(batch):
    return {"input_values": torch.randn(batch, 200)}


def captioned(batch):
    return text(batch) | image(batch)


def grounded(batch):
    # BERT's [CLS], full stop and [SEP], by which the model tells phrases apart.
    tokens = torch.cat([torch.full((batch, 1), 101), ids(batch, 4), torch.tensor([[1012, 102]] * batch)], 1)
    return {"input_ids": tokens, "pixel_values": torch.randn(batch, 3, 64, 64)}


def of_transformers(model, config, **settings):
    return lambda: getattr(hf, model)(getattr(hf, config)(**settings))


def of_timm(name, **settings):
    return lambda: timm.create_model(name, num_classes=10, **settings)


def grounding_dino():
    config = hf.GroundingDinoConfig(
        backbone_config=hf.SwinConfig(**SWIN | {"depths": [1, 1]}, out_indices=[1, 2]),
        text_config=hf.BertConfig(**ENCODER, vocab_size=1100),
        **BOTH_HALVES | {"decoder_layers": 2},
        num_queries=4,
        num_feature_levels=2,
        encoder_n_points=2,
        decoder_n_points=2,
        max_text_len=7,
    )
    return hf.GroundingDinoForObjectDetection(config)


def detr():
    backbone = hf.ResNetConfig(**RESNET, out_indices=[2])
    return hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=backbone, num_queries=4, **BOTH_HALVES))


DECODER = ENCODER | TEXT | TOKENS | {"use_cache": False}
ARCHITECTURES = {
    "bert": (of_transformers("BertForMaskedLM", "BertConfig", **ENCODER, **TEXT), text),
    "albert": (
        of_transformers(
            "AlbertModel", "AlbertConfig", **ENCODER | {"num_hidden_layers": 2}, **TEXT, embedding_size=16
        ),
        text,
    ),
    "gpt2": (
        of_transformers(
            "GPT2LMHeadModel",
            "GPT2Config",
            n_embd=32,
            n_layer=1,
            n_head=2,
            vocab_size=VOCABULARY,
            use_cache=False,
            **TOKENS,
        ),
        text,
    ),
    "gemma": (
        of_transformers("GemmaForCausalLM", "GemmaConfig", **DECODER, num_key_value_heads=1, head_dim=16),
        text,
    ),
    "mixtral": (
        of_transformers(
            "MixtralForCausalLM", "MixtralConfig", **DECODER, num_key_value_heads=1, num_local_experts=4
        ),
        text,
    ),
    "t5": (
        of_transformers(
            "T5ForConditionalGeneration",
            "T5Config",
            vocab_size=VOCABULARY,
            d_model=32,
            d_kv=16,
            d_ff=64,
            num_layers=1,
            num_heads=2,
            use_cache=False,
            decoder_start_token_id=0,
        ),
        translation,
    ),
    "bart": (
        of_transformers("BartForConditionalGeneration", "BartConfig", **BOTH_HALVES, **TEXT, use_cache=False),
        translation,
    ),
    "whisper": (
        of_transformers(
            "WhisperForConditionalGeneration",
            "WhisperConfig",
            **BOTH_HALVES,
            **TOKENS,
            vocab_size=VOCABULARY,
            num_mel_bins=8,
            max_source_positions=12,
            max_target_positions=16,
            decoder_start_token_id=1,
            use_cache=False,
        ),
        speech,
    ),
    "wav2vec2": (
        of_transformers(
            "Wav2Vec2Model",
            "Wav2Vec2Config",
            **ENCODER,
            conv_dim=(16, 16),
            conv_stride=(4, 2),
            conv_kernel=(8, 3),
            num_conv_pos_embeddings=4,
            num_conv_pos_embedding_groups=2,
        ),
        sound,
    ),
    "vit": (
        of_transformers("ViTForImageClassification", "ViTConfig", **ENCODER, **IMAGE, num_labels=10),
        image,
    ),
    "dinov3": (of_transformers("DINOv3ViTModel", "DINOv3ViTConfig", **ENCODER, **IMAGE), image),
    "swin": (of_transformers("SwinModel", "SwinConfig", **SWIN), image),
    "siglip": (of_transformers("SiglipVisionModel", "SiglipVisionConfig", **ENCODER, **IMAGE), image),
    "clip": (
        of_transformers(
            "CLIPModel",
            "CLIPConfig",
            text_config=ENCODER | TEXT | TOKENS,
            vision_config=ENCODER | IMAGE,
            projection_dim=16,
        ),
        captioned,
    ),
    "detr": (detr, image),
    "grounding_dino": (grounding_dino, grounded),
    "resnet": (of_timm("test_resnet"), picture),
    "efficientnet": (of_timm("test_efficientnet", pad_type="same"), picture),
    "convnext": (of_timm("test_convnext"), picture),
    "mlp_mixer": (
        lambda: timm.models.MlpMixer(0, img_size=32, patch_size=8, num_blocks=1, embed_dim=32),
        picture,
    ),
}
