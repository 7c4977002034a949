# Your own subclass of nemo_vlm.Objective, which objective._target_ names, such as
# my_package.MyLoss. Any other key set here is an argument of its constructor.
type: custom
