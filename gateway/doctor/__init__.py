"""`weir doctor`: checks of live replicas, before they take traffic."""
