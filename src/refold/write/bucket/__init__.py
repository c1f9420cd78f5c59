"""`s3://` as DST. A file is a multipart upload, which no reader sees until it is completed."""
