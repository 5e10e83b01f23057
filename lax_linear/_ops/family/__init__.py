"""Recurrences that come down to `linear_attention`: DeltaProduct, RWKV-7, mLSTM and Mamba-3."""
