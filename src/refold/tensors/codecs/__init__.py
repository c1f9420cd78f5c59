"""How bytes become numbers. A codec knows no file and no tensor name."""
