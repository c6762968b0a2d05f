"""Fine-tunes a language model on a text file with LoRA, in little device memory, and saves the adapter."""

from pathlib import Path

import peft
import tenure
import torch
from common import parser
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

options = parser(__doc__, tokens=256, steps=20, rank=16)
options.add_argument("text", type=Path, help="a text file in UTF-8")
options.add_argument("adapter", help="the folder to save it in")
options.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
options.add_argument("--budget", default="160MiB")
options.add_argument("--precision", default="f32", choices=["f32", "q8", "q4"], help="of the frozen weights")
args = options.parse_args()

try:
    text = args.text.read_text(encoding="utf-8-sig")
except OSError as error:
    options.error(f"cannot read {args.text}: {error.strerror}")
except UnicodeDecodeError:
    options.error(f"{args.text} is not in UTF-8; save it so")
ids = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"])
if len(ids) <= args.tokens:
    options.error(f"{args.text} has only {len(ids)} tokens; give a longer text, or fewer than that as --tokens")
# Each passage has one token more, since every position learns to tell the next.
passages = ids.unfold(0, args.tokens + 1, args.tokens)[:, None]

base = AutoModelForCausalLM.from_pretrained(args.model, use_cache=False)
module = peft.get_peft_model(base, peft.LoraConfig(r=args.rank, target_modules="all-linear", task_type="CAUSAL_LM"))
trainer = tenure.Trainer(
    module.train(),
    (passages[0, :, :-1], passages[0, :, 1:]),
    loss=lambda output, labels: F.cross_entropy(output.logits[0].float(), labels[0]),
    optimizer=torch.optim.AdamW([it for it in module.parameters() if it.requires_grad], lr=1e-3),
    clip_grad_norm=1.0,
    budget=args.budget,
    precision=args.precision,
)
print(f"{trainer.plan.total_bytes / 2**20:.0f} MiB of the device, {trainer.plan.host_bytes / 2**20:.0f} of the host")

for step in range(1, args.steps + 1):
    passage = passages[torch.randint(len(passages), ())]
    print(f"step {step}: loss {trainer.step(passage[:, :-1], passage[:, 1:]):.3f}", flush=True)
module.save_pretrained(args.adapter)
