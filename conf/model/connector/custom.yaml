# Your own nn.Module. Any other key set here is an argument of its constructor.
type: custom
_target_: null  # such as my_package.MyConnector
