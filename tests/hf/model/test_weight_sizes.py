"""What a self-draft counts and copies of experts, output layers and towers."""

import pytest
import transformers

from pydecode.hf._model.twin import twin_of
from pydecode.hf._model.weight_sizes import WeightSizes
from tests.hf.model.stepping import assert_rows_are_as_if_alone
from tests.hf.tiny import tiny_model


def test_a_capped_output_layer_has_no_sketch_to_forgo():
    capped, plain = (tiny_model("gemma2", final_logit_softcapping=cap) for cap in (30.0, None))
    assert WeightSizes.of(capped).coarse_forecast(fuses=False).forgone_sketch == 0
    assert WeightSizes.of(plain).coarse_forecast(fuses=False).forgone_sketch > 0


def test_a_copy_saves_less_of_a_step_whose_layers_are_not_fused():
    sizes = WeightSizes.of(tiny_model("llama"))
    assert sizes.coarse_forecast(fuses=True).step < sizes.coarse_forecast(fuses=False).step < 1


def test_the_forecast_of_a_self_draft_counts_only_the_experts_that_a_token_visits():
    few, many = (
        WeightSizes.of(tiny_model("mixtral", num_local_experts=count)) for count in (4, 40)
    )
    routers = 2 * (40 - 4) * 32 * 4  # layers, experts, width and bytes
    read = [sizes.linear_read_bytes + sizes.other_read_bytes for sizes in (few, many)]
    assert read[1] - read[0] == pytest.approx(routers)
    assert many.total_bytes > 5 * few.total_bytes


def test_a_self_draft_neither_counts_nor_copies_a_vision_tower():
    text = tiny_model("gemma3_text")
    sizes = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1}
    vision = sizes | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    assert WeightSizes.of(model).linear_count == WeightSizes.of(text).linear_count

    tower = model.model.vision_tower
    twin = twin_of(model, with_kernels=True, attention="eager", coarse=True)
    assert twin.model.vision_tower is tower
    assert not any("vision_tower" in name for name, _ in twin.named_modules())
    assert twin_of(model, with_kernels=True).model.vision_tower is not tower  # it may get images
    assert_rows_are_as_if_alone(model, steps=[], runner="packed")
