# The model of experiment=modelnet_ptv3: three stages on ModelNet40's HDF5, and otherwise the published five.
defaults:
  - ptv3

enc_depths: ${if_hdf5:[2,2,2],[2,2,2,6,2]}
enc_channels: ${if_hdf5:[64,128,256],[32,64,128,256,512]}
drop_path: ${if_hdf5:0.15,0.3}
