"""A seeded fuzzer of models and of API calls. Run it with: python tests/fuzz.py --help"""
