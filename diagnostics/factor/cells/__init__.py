"""Factor fits of counts, of ordinal answers and of censored amounts.

`result.py` has what they share, and `counts.py`, `ordinal.py` and `censored.py` what each adds. All of them see rows
through the working cells of `inference/factor/working/`.
"""
