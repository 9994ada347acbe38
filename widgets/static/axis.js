// The axis that the charts share: which layers have a column, and how wide each is.
import { sum } from "./dom.js";

// However little a layer weighs, its column keeps this share of the mean width.
const NARROWEST = 0.2;

export class Axis {
  /** `isShown` and `weights` are by layer. The mean width of a column is 1. */
  constructor(isShown, weights = null) {
    this.columns = [...isShown.keys()].filter((index) => isShown[index]);
    const mean = weights && sum(this.columns.map((index) => weights[index])) / this.columns.length;
    const widthOf = (index) => (mean ? NARROWEST + ((1 - NARROWEST) * weights[index]) / mean : 1);
    // For each layer and for the end: the width before it, and the number of columns in that.
    [this.edges, this.ranks] = [[0], [0]];
    isShown.forEach((shown, index) => {
      this.edges.push(this.edges[index] + (shown ? widthOf(index) : 0));
      this.ranks.push(this.ranks[index] + shown);
    });
    this.width = this.edges.at(-1) || 1;
  }

  /** The number of the column at a position, or of the nearest. */
  columnAt(x) {
    let [low, high] = [0, this.columns.length - 1];
    while (low < high) {
      const middle = (low + high + 1) >> 1;
      if (this.edges[this.columns[middle]] <= x) low = middle;
      else high = middle - 1;
    }
    return low;
  }

  layerAt(x) {
    return this.columns[this.columnAt(x)] ?? 0;
  }

  middle(layer) {
    return (this.edges[layer] + (this.edges[layer + 1] ?? 0)) / 2;
  }

  /** The layers whose columns are in a view. */
  within({ x, width }) {
    return this.columns.slice(this.columnAt(x), this.columnAt(x + width) + 1);
  }

  /** The layer so many columns on. A folded one lies between two. */
  after(layer, by) {
    const isBetween = this.ranks[layer + 1] === this.ranks[layer];
    const column = this.ranks[layer] + by - (isBetween && by > 0);
    return this.columns[Math.min(Math.max(column, 0), this.columns.length - 1)] ?? 0;
  }
}
