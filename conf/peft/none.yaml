# @package _global_
peft: null
