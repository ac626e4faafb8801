"""A model's KL and perplexity in SGLang, on one attention backend and cache type.

KL is from the same model in transformers, in float32. Latens's per-head prefill reads every key from the
cache, as decoding does. Options other than these go to SGLang.
"""

import argparse
import math
from pathlib import Path

import sglang
import torch
import transformers
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

WINDOW = 2048


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options, others = parser.parse_known_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(options.text.read_text(encoding="utf-8-sig"), add_special_tokens=False).input_ids
    windows = [[tokenizer.bos_token_id, *ids[i : i + WINDOW - 1]] for i in range(0, len(ids), WINDOW - 1)]
    reference = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    # SGLang's API gives a whole distribution only as Python objects, so its hidden states are read instead.
    flags = ["--model-path", options.model, "--enable-return-hidden-states", "--disable-radix-cache", *others]
    load_plugins()
    figures = []
    with sglang.Engine(server_args=prepare_server_args(flags)) as engine:
        for window in windows[: options.windows]:
            result = engine.generate(
                input_ids=window, sampling_params={"max_new_tokens": 1}, return_hidden_states=True
            )
            tokens = torch.tensor(window)
            states = torch.tensor(result["meta_info"]["hidden_states"][0])
            exact_states = reference.base_model(tokens[None]).last_hidden_state[0]
            for some in torch.arange(1, len(window)).split(256):
                ours, exact = (
                    reference.lm_head(each[some - 1]).log_softmax(1) for each in (states, exact_states)
                )
                losses = (-each[range(len(some)), tokens[some]] for each in (ours, exact))
                figures.append(torch.stack([(exact.exp() * (exact - ours)).sum(1), *losses]))
        kl, loss, exact_loss = torch.cat(figures, 1).mean(1).tolist()
        print(f"KL {kl:.4f}, perplexity {math.exp(loss):.2f} against {math.exp(exact_loss):.2f}", flush=True)


if __name__ == "__main__":
    main()
