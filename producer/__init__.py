"""Turn text into shards: read, split, tokenize, pack, mask, mix, publish. `pipeline.py` joins the stages."""
