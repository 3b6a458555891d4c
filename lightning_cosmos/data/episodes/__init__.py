"""Robot episodes: LeRobot datasets, and the HDF5 layouts of LIBERO, RoboCasa and ALOHA."""
