"""Tiny random checkpoints. Transformers writes them, independently of the plugin's tensor names."""

import json


def write_random_checkpoint(directory, config, original_format=True):
    """Write a checkpoint for `config`, the contents of config.json with `model_type` and `architectures`.

    Norm weights, biases and attention sinks are random too, so that a misplaced one changes the logprobs.
    Without `original_format`, experts are stacked as Transformers holds them in memory.
    """
    import torch
    import transformers

    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    model = getattr(transformers, config["architectures"][0])(
        transformers.AutoConfig.from_pretrained(directory)
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
            else:
                parameter.normal_(mean=float("norm" in name and name.endswith("weight")), std=0.3)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(directory, save_original_format=original_format)
    (directory / "config.json").write_text(json.dumps(config))  # restores the fields that Transformers drops
