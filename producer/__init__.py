"""Turn text into shards. `pipeline.py` joins the stages: reading, cleaning, records and publishing."""
