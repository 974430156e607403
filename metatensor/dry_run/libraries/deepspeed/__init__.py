"""DeepSpeed. Its own Python code runs on fake tensors, so buckets, prefetching and offloading follow its release."""
