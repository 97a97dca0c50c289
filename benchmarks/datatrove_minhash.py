"""datatrove's MinHash, for cleaning.py to time: datatrove_minhash.py CORPUS NEW_FOLDER en|zh WORKERS."""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter


def main(corpus, folder, language, workers):
    signatures, buckets, removed = (f"{folder}/{name}" for name in ("signatures", "buckets", "removed"))
    kept = JsonlWriter(f"{folder}/kept", compression=None)
    stages = [
        ([JsonlReader(corpus), minhash.MinhashDedupSignature(signatures, language=language)], workers),
        ([minhash.MinhashDedupBuckets(signatures, buckets)], minhash.MinhashConfig().num_buckets),
        ([minhash.MinhashDedupCluster(buckets, removed)], 1),
        ([JsonlReader(corpus), minhash.MinhashDedupFilter(removed), kept], workers),
    ]
    for number, (steps, tasks) in enumerate(stages):
        options = {"logging_dir": f"{folder}/logs/{number}", "start_method": "fork"}  # its quickest way to start
        LocalPipelineExecutor(steps, tasks=tasks, workers=min(tasks, workers), **options).run()


if __name__ == "__main__":
    main(*sys.argv[1:4], int(sys.argv[4]))
