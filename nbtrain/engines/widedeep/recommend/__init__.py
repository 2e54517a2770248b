"""--task recommend: retrieve candidates for a user from a log of events, and rank them with the network."""
