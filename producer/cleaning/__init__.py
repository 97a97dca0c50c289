"""Which documents reach the spool. Each stage passes all the text on, and gives another fate to what it leaves out."""
