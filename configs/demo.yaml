# qbisect run --config configs/demo.yaml
# Keys are the options of `qbisect run`. Paths start at this file's folder.
float_model: ../bisect/qbisect/demo/float.onnx
quantized_model: ../bisect/qbisect/demo/int8.onnx
samples: pictures
color: rgb
scale: 1/255
metric: detections
recover: 0.9
output: ../qbisect-out
