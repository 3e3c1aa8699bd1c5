"""What every workload and front end shares: requests, events, receipts, errors and the contracts."""
