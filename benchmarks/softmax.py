"""Whether the sampled softmax costs anything: the default run beside `--objective mlm`, over seeds of pretraining.

DATA is as for tasks.py. Each model is fine-tuned on few labels, and scored on WikiText-2 for what it has forgotten.
"""

import argparse
import json
import tempfile
from pathlib import Path

from contest import flags, print_table, score
from tasks import CASES, SMALL, run, write_few, write_text

from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.tasks.task import read_task


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--task", choices=["clinc150", "hwu64", "banking77", "chemprot"], default="clinc150")
    parser.add_argument("--seeds", type=int, default=3, help="of pretraining, and as many of fine-tuning for each")
    parser.add_argument("--teacher", help="to learn from this embedding model too")
    options = parser.parse_args()
    exact, teacher = ("distillation", flags(teacher=options.teacher)) if options.teacher else ("mlm", [])
    train, test = (options.data / f"tasks/{options.task}/{part}.csv" for part in ("train", "test"))
    task = read_task(TaskSettings(train=train, test=test))
    with tempfile.TemporaryDirectory() as folder:
        work, models = Path(folder), {("the first model", ""): SMALL}
        text = write_text(CASES[options.task], task, options.data, work / "text.jsonl")
        for objective in (exact, f"sampled_{exact}"):
            for seed in range(options.seeds):
                out = work / f"{objective}-{seed}"
                run("train", text, *flags(model=SMALL, objective=objective, seed=seed, out=out), *teacher)
                models[objective, seed] = out / "latest"
        words = flags(train=write_few(task, work), test=test, seeds=options.seeds, mistakes=work / "mistakes.txt")
        found = json.loads(run("finetune", *models.values(), *words, "--json"))["models"]
        general = [score(model, [options.data / "corpora/wikitext2-test.txt"])[0] for model in models.values()]
    rows = zip(models, found, general, strict=True)
    print_table(
        ["Objective", "Seed", "Accuracy", "Loss on general text"],
        [[*name, f"{100 * its['mean']:.1f}", f"{loss:.2f}"] for name, its, loss in rows],
    )


if __name__ == "__main__":
    main()
