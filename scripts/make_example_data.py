"""Write the example's data: sentences of film reviews, model-written and model-labelled.

SmolLM2-360M-Instruct continues lists of one-line reviews, and Flan-T5 labels each new line as positive or negative.
Neither is the judge that evaluation uses. Run it as `python scripts/make_example_data.py FOLDER`.
"""

import json
import random
import re
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from rlhf_core.modeling.generation import generate
from rlhf_core.modeling.networks import Policy
from rlhf_core.trajectories import SamplingOptions, SamplingRequest

WRITER, LABELLER = "HuggingFaceTB/SmolLM2-360M-Instruct", "google/flan-t5-base"
ROUNDS, LISTS, LINES = 36, 6, 32
SFT_ROWS, PAIRS = 640, 900
PREFIX = "Review:"

# Written by a model too. They only set the tone of each list, and are not part of the data.
LEADS = {
    "glowing": [
        "Every scene crackles with wit and real feeling.",
        "It moves slowly, yet I never wanted it to end.",
        "The two leads make a tired premise feel brand new.",
        "A small, generous comedy that earns its happy ending.",
        "You leave the cinema a little kinder than you went in.",
        "Even the minor characters are drawn with loving care.",
        "What starts as a heist becomes a moving family portrait.",
        "Her first feature is as assured as most people's tenth.",
        "Beautifully shot, and sharper than its trailer suggests.",
        "This sequel has more heart than the original.",
    ],
    "scathing": [
        "Every scene limps along without a single laugh.",
        "It moves slowly, and goes nowhere at all.",
        "The two leads look as bored as the audience.",
        "A loud, witless comedy that wastes a fine cast.",
        "You leave the cinema wishing you had stayed at home.",
        "Even the fight scenes are dull and badly cut.",
        "What starts as a thriller collapses into nonsense.",
        "His first feature is a clumsy, overlong mess.",
        "Cheaply shot, and duller than its trailer suggests.",
        "This sequel has none of the original's charm.",
    ],
}


def write_sentences(chance: random.Random) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(WRITER)
    policy = Policy(AutoModelForCausalLM.from_pretrained(WRITER, dtype=torch.bfloat16))
    policy.use_packing(True)
    sampling = SamplingOptions(22, 0.85, tokenizer("\n")["input_ids"] + tokenizer(".")["input_ids"])
    sentences: dict[str, None] = {}
    for _ in range(ROUNDS):
        requests = []
        for tone in list(LEADS) * (LISTS // 2):
            lines = "".join(f"- {line}\n" for line in chance.sample(LEADS[tone], 4))
            prompt = tokenizer(f"Lines from {tone} film reviews:\n{lines}-")["input_ids"]
            requests.append(SamplingRequest(prompt, [chance.getrandbits(32) for _ in range(LINES)]))
        for samples in generate(policy, requests, sampling, torch.device("cpu")):
            for text in (tokenizer.decode(sample.tokens).strip() for sample in samples):
                if re.fullmatch(r"[A-Z][A-Za-z ,'-]+\.", text) and 7 <= len(text.split()) <= 19:
                    sentences[text] = None
    return [text for text in sentences if not any(text in leads for leads in LEADS.values())]


@torch.no_grad()
def positive_chances(sentences: list[str]) -> list[float]:
    tokenizer = AutoTokenizer.from_pretrained(LABELLER)
    model = AutoModelForSeq2SeqLM.from_pretrained(LABELLER, dtype=torch.bfloat16)
    words = [tokenizer(word)["input_ids"][0] for word in ("negative", "positive")]
    chances = []
    for start in range(0, len(sentences), 64):
        questions = [f"{text} Positive or negative review?" for text in sentences[start : start + 64]]
        first = torch.full((len(questions), 1), model.config.decoder_start_token_id)
        logits = model(**tokenizer(questions, padding=True, return_tensors="pt"), decoder_input_ids=first).logits
        chances += logits[:, 0, words].float().softmax(-1)[:, 1].tolist()
    return chances


def main(folder: Path) -> None:
    chance = random.Random(0)
    sentences = write_sentences(chance)
    chance.shuffle(sentences)
    labelled = list(zip(sentences, positive_chances(sentences), strict=True))
    positive, negative = [s for s, p in labelled if p > 0.8], [s for s, p in labelled if p < 0.2]

    def opening(text: str) -> str:
        return " ".join([PREFIX, *text.split()[:3]])

    taught = positive[: SFT_ROWS // 2] + negative[: SFT_ROWS // 2]
    chance.shuffle(taught)
    pairs = list(zip(positive[SFT_ROWS // 2 :], negative[SFT_ROWS // 2 :], strict=False))[:PAIRS]
    files = {
        "sft": [{"prompt": opening(text), "completion": " " + text.split(maxsplit=3)[3]} for text in taught],
        "preference": [{"prompt": PREFIX, "chosen": f" {good}", "rejected": f" {bad}"} for good, bad in pairs],
        "prompts": [{"prompt": prompt} for prompt in dict.fromkeys(map(opening, sentences))],
    }
    for kind, rows in files.items():
        (folder / f"{kind}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        print(f"{kind}: {len(rows)} rows")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
