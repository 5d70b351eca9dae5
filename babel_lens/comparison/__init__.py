"""An SAE beside codecs and PCA."""
