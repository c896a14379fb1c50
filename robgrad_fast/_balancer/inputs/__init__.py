"""What the user hands to a balancer, checked: parameters, losses and micro-batches."""
