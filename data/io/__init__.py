"""Readers of files: text, workbooks, Parquet, AnnData, and those of SPSS, Stata and SAS."""
