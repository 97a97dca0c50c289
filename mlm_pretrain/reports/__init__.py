"""What a run has done: its status, its report and its exported model. Nothing here writes to a run or holds it up."""
