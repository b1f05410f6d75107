"""BLEU, METEOR, ROUGE-L, CIDEr-D, fact accuracy and caption diagnostics."""
