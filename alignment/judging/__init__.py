"""What says how good a reply is: reward models, classifiers, the user's functions and endpoints."""
