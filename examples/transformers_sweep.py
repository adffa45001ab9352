"""Fine-tunes distilgpt2 over a sweep that includes a ruinous rate, then resumes the run whose schedule went wrong.

    python examples/transformers_sweep.py [--tiny]

With `--tiny`, a small model of the same kind trains from scratch, and nothing is downloaded.
"""

import pydoc_data.topics
import sys

import mlflow
import torch
import transformers

import mlflow_gradhealth

TINY = "--tiny" in sys.argv
STEPS, RATE, RUINOUS = (48, 3e-3, 1.0) if TINY else (24, 5e-5, 3e-2)
text = " ".join(pydoc_data.topics.topics.values())[:30_000]
tokens = (
    list(text.encode()) if TINY else transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").encode(text)
)
data = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, 32, 32)]


def train(name, rate_at, resume_from=None):
    transformers.set_seed(0)
    if TINY:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=256, n_embd=32, n_layer=1, n_head=2))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    optimizer = torch.optim.AdamW(model.parameters(), 1.0)
    arguments = transformers.TrainingArguments(
        name, max_steps=STEPS, save_steps=STEPS // 3, per_device_train_batch_size=2, report_to="mlflow", use_cpu=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_at)
    with mlflow.start_run(run_name=name) as run:
        transformers.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, schedule)).train(resume_from)
    return run.info.run_id


mlflow_gradhealth.autolog()
mlflow.set_experiment("sweep")
train("steady", lambda step: RATE)
train("ruinous", lambda step: RUINOUS)
broken = train("ruinous-later", lambda step: RATE if step < STEPS // 2 else RUINOUS)
print(mlflow_gradhealth.scan("sweep")[["run_name", "status", "finding", "step"]])

finding = mlflow_gradhealth.diagnose(broken).iloc[0]
resumed = train("resumed", lambda step: RATE, resume_from=finding.last_good_checkpoint)
print("Resumed from", finding.last_good_checkpoint, "and is", mlflow_gradhealth.diagnose(resumed).attrs["status"])
