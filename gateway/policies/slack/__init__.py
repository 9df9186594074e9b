"""The default policy, and the model of the engines that it decides by."""
