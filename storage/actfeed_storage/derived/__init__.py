"""What is worked out from a store's rows: filters, subsets and moments."""
