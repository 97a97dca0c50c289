"""What a run has done: its status, its report and its model card. Nothing here writes to a run or holds it up."""
