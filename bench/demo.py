"""Compare forests and KNN with scikit-learn's on real and synthetic data. Both libraries use all cores."""

import time

import sklearn.ensemble
import sklearn.neighbors

from bench import generated, real
from fastneighbors import KNNClassifier, compare_backends
from trees import RandomForestClassifier


def print_comparison(title, our_model, sklearn_model, X, y, n_test_rows):
    print(f"\n{title}: {len(X) - n_test_rows:,} x {X.shape[1]} to fit, {n_test_rows:,} held out")
    print(f"  {'':14}{'accuracy':>9}{'fit':>10}{'predict':>10}", flush=True)
    our_model.fit(X[:5000], y[:5000]).predict(X[:5000])  # Compile the kernels before timing.
    for library, model in (("fastneighbors", our_model), ("scikit-learn", sklearn_model)):
        start_time = time.perf_counter()
        model.fit(X[n_test_rows:], y[n_test_rows:])
        fit_end_time = time.perf_counter()
        y_pred = model.predict(X[:n_test_rows])
        times = f"{fit_end_time - start_time:8.2f} s{time.perf_counter() - fit_end_time:8.2f} s"
        accuracy = (y_pred == y[:n_test_rows]).mean()
        print(f"  {library:14}{accuracy:9.4f}{times}   {describe_model(model)}", flush=True)


def describe_model(model):
    if hasattr(model, "n_neighbors_"):
        return f"selected k={model.n_neighbors_}, weights={model.weights_!r}, scale={model.scale_!r}"
    if hasattr(model, "n_neighbors"):
        return f"default k={model.n_neighbors}"
    return f"out-of-bag accuracy {model.oob_score_:.4f}" if hasattr(model, "oob_score_") else ""


def make_forests(n_trees):
    sklearn_forest = sklearn.ensemble.RandomForestClassifier(n_trees, n_jobs=-1, random_state=0)
    return RandomForestClassifier(n_trees, random_state=0), sklearn_forest


def make_knn_models():
    return KNNClassifier(), sklearn.neighbors.KNeighborsClassifier(n_jobs=-1)


def main():
    print("Kernels compile on first use, which takes some seconds, and are then cached on disk.")
    flights, is_late = real.load_flights()
    X = flights.select_dtypes("number")
    print_comparison("Late flights, numeric columns, 100 trees", *make_forests(100), X, is_late, 50_000)
    print_comparison("Country from position, KNN", *make_knn_models(), *real.load_cities(), 50_000)
    X, y = generated.make_table(1_020_000)
    print_comparison("Synthetic table, 20 trees", *make_forests(20), X, y, 20_000)
    print_comparison("Synthetic table, KNN", *make_knn_models(), X, y, 20_000)
    print("\nExact and approximate search on synthetic embeddings", flush=True)
    embeddings = generated.make_embeddings(200_000)
    print(compare_backends(embeddings, recalls=(0.9, 0.99), backends=("brute", "ivf")))


if __name__ == "__main__":
    main()
