"""Models that see an image, against `transformers`."""

import numpy as np
import pytest
import tokenizers
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.engine import capacity, models, runs

pytestmark = runs.needs_newer

_SPECIAL = {
    "vision_start_token": "<|vision_start|>",
    "image_token": "<|image_pad|>",
    "vision_end_token": "<|vision_end|>",
    "video_token": "<|video_pad|>",
}
IDS = {f"{name}_id": number for number, name in enumerate(_SPECIAL, 2)}
_VISION = {"depth": 2, "hidden_size": 144, "num_heads": 2, "intermediate_size": 256}
_VISION |= {"out_hidden_size": 256, "num_position_embeddings": 64}


def _text(config):
    return {key: value for key, value in config.to_dict().items() if key != "model_type"}


def qwen3_vl(kind=transformers.Qwen3VLConfig, text=models.qwen3):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [24, 20, 20]}
    text = _text(text()) | {"rope_parameters": rope | {"mrope_interleaved": True}}
    return kind(text_config=text, vision_config=_VISION | {"deepstack_visual_indexes": [0]}, **IDS)


def qwen3_vl_moe():
    return qwen3_vl(transformers.Qwen3VLMoeConfig, models.qwen3_moe)


def qwen3_5():
    text = _text(models.qwen3_5())
    return transformers.Qwen3_5Config(text_config=text, vision_config=_VISION, **IDS)


def save_processor(folder):
    """Returns its part for images."""
    words = ["<pad>", "<end>", *_SPECIAL.values()]
    words += [f"w{number}" for number in range(len(words), models.VOCABULARY)]
    splitter = tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(splitter),
        pad_token="<pad>",
        eos_token="<end>",
        extra_special_tokens=_SPECIAL,
    )
    sizes = {"patch_size": 16, "size": {"shortest_edge": 32**2, "longest_edge": 256**2}}
    images = transformers.Qwen2VLImageProcessor(**sizes)
    videos = transformers.Qwen3VLVideoProcessor(**sizes)
    transformers.Qwen3VLProcessor(images, tokenizer, videos).save_pretrained(folder)
    return images


def transpose_experts(path):
    """As they are in published checkpoints, which is how vLLM reads them."""
    weights = load_file(path)
    weights |= {name: x.mT.contiguous() for name, x in weights.items() if ".experts." in name}
    save_file(weights, path)


@pytest.mark.parametrize("config", [qwen3_vl, qwen3_vl_moe, qwen3_5])
def test_an_image_between_words(tmp_path, config):
    model = models.save(config(), tmp_path, transformers.AutoModelForImageTextToText)
    transpose_experts(tmp_path / "model.safetensors")
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(96, 128, 3), dtype="u1"))
    image.save(path := tmp_path / "image.png")
    pixels = save_processor(tmp_path)(image, return_tensors="pt")

    def show_image(_, tokens, others):
        return tokens, {"mm_token_type_ids": (tokens[0] == IDS["image_token_id"]).int(), **pixels}

    model.register_forward_pre_hook(show_image, with_kwargs=True)
    request = runs.request(5, prefix=[9, *[*IDS.values()][:3]]) | {"image": str(path)}
    engine = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1, "video": 0}}
    run = runs.served(tmp_path, [request], **engine)
    runs.assert_findings(run.output)
    capacity.assert_fit_agrees(tmp_path, run)
    assert run.results[0]["prompt"].count(IDS["image_token_id"]) == 12
    runs.assert_greedy(model, run.results)
    runs.assert_logprobs(model, run.results)
