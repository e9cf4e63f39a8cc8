"""The accuracy protocols of `usip eval`. docs/measurements/ defines them."""
