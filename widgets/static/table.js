// A table that sorts by any column, and draws its rows a page at a time.
import { count, fill, h, nameText } from "./dom.js";

const PAGE_ROWS = 24;

/** The first cell of a row, by which the keyboard reaches it. */
export function rowButton(name, ...before) {
  return h("button.plain.row", {}, before, nameText(name));
}

/**
 * A column has a `title`, a `key(row)` to sort by, and a `cell(row)` or else a `text(key)`. One
 * that `isWide` is left out of a narrow view. `rows(compare)` may sort for itself, as a tree does.
 */
export class Table {
  constructor({ columns, rows, sortBy = null, isTree = false, onclick, isCurrent }) {
    Object.assign(this, { rows, sortBy, isTree, onclick, isCurrent, direction: -1 });
    this.columns = columns.filter(Boolean);
    this.limit = isTree ? Infinity : PAGE_ROWS;
    [this.head, this.body, this.more] = [h("tr"), h("tbody"), h("div")];
    const onscroll = ({ target }) => {
      const isAtEnd = target.scrollTop + 2 * target.clientHeight > target.scrollHeight;
      if (isAtEnd) this.more.firstChild?.click();
    };
    const table = h("table", {}, h("thead", {}, this.head), this.body);
    this.element = h("div.scroll", { onscroll }, table, this.more);
  }

  classes({ isWide, isText }, index) {
    return (isWide ? ".wide" : "") + (isText || !index ? ".text" : "");
  }

  header(column, index) {
    const { title, key, width } = column;
    const onclick = () => {
      this.direction = title === this.sortBy ? -this.direction : index ? -1 : 1;
      this.sortBy = title;
      this.draw();
    };
    const order = title !== this.sortBy ? null : this.direction > 0 ? "ascending" : "descending";
    const label = key ? h("button.plain", { onclick, "data-key": title }, title) : title;
    const style = index ? { width: typeof width === "string" ? width : `${width ?? 84}px` } : {};
    return h(`th${this.classes(column, index)}`, { "aria-sort": order, style }, label);
  }

  row(item, position) {
    const cells = this.columns.map((column, index) => {
      const value = column.cell ? null : column.key(item);
      const content = column.cell ? column.cell(item) : value === null ? "–" : column.text(value);
      const title = typeof content === "string" ? content : null;
      return h(`td${this.classes(column, index)}`, { title }, content);
    });
    const onclick = this.onclick && (() => this.onclick(item));
    const row = h(this.isCurrent?.(item) ? "tr.current" : "tr", onclick ? { onclick } : {}, cells);
    row.querySelectorAll("button").forEach((x, index) => (x.dataset.key = `${position} ${index}`));
    return row;
  }

  draw() {
    const key = this.columns.find(({ title }) => title === this.sortBy)?.key;
    const compare = (first, second) => {
      const [a, b] = key ? [key(first) ?? -Infinity, key(second) ?? -Infinity] : [];
      return this.direction * (a < b ? -1 : a > b ? 1 : 0);
    };
    const rows = this.isTree ? this.rows(compare) : [...this.rows()].sort(compare);
    fill(this.head, this.columns.map((column, index) => this.header(column, index)));
    fill(this.body, rows.slice(0, this.limit).map((item, position) => this.row(item, position)));
    const onclick = () => {
      this.limit *= 5;
      this.draw();
    };
    const left = rows.length - this.limit;
    fill(this.more, left > 0 && h("button", { onclick, "data-key": "more" }, `${count(left)} more…`));
    return this.element;
  }
}
