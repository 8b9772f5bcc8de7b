# The hb_mapper config of a finished build: a tiny model from the tests, whose results are in working_dir.
model_parameters:
  onnx_model: ../tests/fixtures/uneven/tiny.onnx
  march: bayes-e
  working_dir: ../tests/fixtures/uneven/model_output
  output_model_file_prefix: tiny
input_parameters:
  input_type_rt: featuremap
  input_layout_rt: NCHW
  input_type_train: featuremap
  input_layout_train: NCHW
  norm_type: no_preprocess
calibration_parameters:
  cal_data_dir: ../tests/fixtures/uneven/cal_x
  cal_data_type: float32
  calibration_type: max
compiler_parameters:
  optimize_level: O0
